-- The fields of a new task, as `wire.inserts` sends them.
local ID <const> = 1
local NAME <const> = 2
local QUEUE <const> = 3
local PAYLOAD <const> = 4
local PRIORITY <const> = 5
local ORIGIN <const> = 6
local PLAIN <const> = 7
local OPTIONS <const> = 8

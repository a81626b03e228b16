-- Giving the chosen tasks to a worker. A task with the form NEW only has a STATE put in front of it.
--#include jobs

-- Leases the tasks with these ids, and returns their packed Jobs and the ids that it leased.
--
-- `found` has the packed tasks, and `used` says how many of the request's tokens are gone. `lane_of(key)` gives
-- a lane's queue, name and default_attempts. `lease_other(n, token, fence, payload, spec)` leases a task of any
-- other form, and returns its Job or nil. If that function is not given, such a task makes this return nil, with
-- nothing written.
local function lease_tasks(request, ids, found, used, lane_of, lease_other)
  local payloads = call('HMGET', NS .. 'payload', unpack(ids, 1, #found))
  local jobs, leased_ids, states, leased, by_lane = small_array(), small_array(), small_array(), small_array(), {}
  local tokens, worker, lease, first_fence = request.tokens, request.worker, request.lease, next_fence()
  local score, count, size, specs = format('%d', now + lease), 0, 0, nil
  -- Neighbouring tasks usually share their lane and options, so what follows from those is remembered.
  local lane, last_key, last_optional, rest, simple, last_max_attempts, last_spec, suffix
  for n = 1, #found do
    local id, token, fence, job = ids[n], tokens[used + count + 1], first_fence + count, nil
    local intact, form, _, plain, seq, run_at, max_attempts, _, has_spec, key, optional =
      pcall(sunpack, BASE, found[n])
    if intact and form == NEW and now - run_at < MAX_DURATION and optional ~= last_optional then
      intact, rest, simple = pcall(job_options, optional)
      last_optional, last_spec = intact and optional, nil
    end
    if intact and form == NEW and now - run_at < MAX_DURATION and rest then
      if key ~= last_key then
        lane = by_lane[key]
        if not lane then
          local known = lane_of(key)
          local attempts = known.default_attempts
          lane = {
            names = pack(known.name, known.queue), default_attempts = attempts, count = 0, waited = 0,
            attempt = spack(
              ATTEMPT, 'running', 'leased', #worker, worker, 1, 1, now + lease, now, NONE, lease, attempts
            ),
          }
        end
        last_key, by_lane[key] = key, lane
      end
      lane.count, lane.waited = lane.count + 1, lane.waited + (now > run_at and now - run_at or 0)
      -- Each array holds a command's arguments in pairs: field and value, or score and member.
      form, size = plain == 1 and simple and FIRST_RUN or GENERAL, size + 2
      states[size - 1], leased[size - 1] = id, score
      states[size] = spack(CLAIM, form, fence, #token, token) .. lane.attempt .. found[n]
      leased[size] = spack(WAKE_MEMBER, seq, id)

      specs = specs or (has_spec == 1 and call('HMGET', NS .. 'spec', unpack(ids, 1, #found)))
      local spec = specs and specs[n] or ''
      max_attempts = max_attempts ~= NONE and max_attempts or lane.default_attempts
      if spec ~= last_spec or max_attempts ~= last_max_attempts then
        suffix, last_spec, last_max_attempts = job_suffix(spec, 1, max_attempts, rest), spec, max_attempts
      end
      job = job_piece(id, token, fence, lane.names, payloads[n] or '', suffix)
    elseif lease_other then
      specs = specs or call('HMGET', NS .. 'spec', unpack(ids, 1, #found))
      job = lease_other(n, token, fence, payloads[n] or '', specs[n] or '')
    else
      return nil
    end
    if job then
      count = count + 1
      jobs[count], leased_ids[count] = job, id
    end
  end

  if size > 0 then
    call('HSET', TASKS, unpack(states, 1, size))
    call('ZADD', NS .. 'wake:leased', unpack(leased, 1, size))
  end
  for key, totals in pairs(by_lane) do
    local tallies = NS .. 'tallies:' .. key
    try_call('HINCRBY', tallies, 'started', totals.count == 1 and '1' or format('%d', totals.count))
    try_call('HINCRBY', tallies, 'wait_time', format('%d', totals.waited))
  end
  meta.fence = count > 0 and first_fence + count - 1 or meta.fence
  return jobs, leased_ids
end

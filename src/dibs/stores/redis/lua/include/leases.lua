-- Giving the chosen tasks to a worker. A task with the form NEW only has a STATE put in front of it.
-- layouts.lua describes the forms, and jobs.lua packs the reply.
--#include jobs

-- Leases the tasks with these ids, and returns their packed Jobs and the ids that it leased.
--
-- `found` has the packed tasks, and `used` says how many of the request's tokens are gone. `their_lanes` has each
-- lane's queue, name and default_attempts by its key, and gets the number of NEW tasks `taken` from it.
-- `lease_other(n, token, fence, payload, spec)` leases a task of any other form, and returns its Job or nil.
-- If that function is not given, such a task makes this return nil, with nothing written.
local function lease_tasks(request, ids, found, used, their_lanes, lease_other)
  local payloads = call('HMGET', NS .. 'payload', unpack(ids, 1, #found))
  local jobs, leased_ids, states, leased, by_lane = small_array(), small_array(), small_array(), small_array(), {}
  local tokens, worker, lease, first_fence = request.tokens, request.worker, request.lease, next_fence()
  local score, count, size, specs = format('%d', now + lease), 0, 0, nil
  local layout = BASE_START .. 'I4c0'
  -- Neighbouring tasks usually share their lane and options, so what follows from those is remembered.
  local last_optional, rest, simple = '', pack({}, false, true, 1, false, nil, nil, nil), true
  local lane, last_key, last_max_attempts, last_spec, suffix, last_attempts, attempt
  for n = 1, #found do
    local id, token, fence, job = ids[n], tokens[used + count + 1], first_fence + count, nil
    local intact, form, _, plain, seq, run_at, max_attempts, _, has_spec, key, optional =
      pcall(sunpack, layout, found[n])
    local is_new = intact and form == NEW and now - run_at < MAX_DURATION
    if is_new and optional ~= last_optional then
      is_new, rest, simple = pcall(job_options, optional)
      last_optional, last_spec = is_new and optional, nil
    end
    -- A new task is leased here without being decoded. Any other goes to `lease_other`.
    if is_new and rest then
      if key ~= last_key then
        last_key, lane = key, by_lane[key]
        if not lane then
          local known = their_lanes[key]
          local attempts = known.default_attempts
          if attempts ~= last_attempts then
            last_attempts, attempt = attempts, spack(
              ATTEMPT, 'running', 'leased', #worker, worker, 1, 1, now + lease, now, NONE, lease, attempts
            )
          end
          lane = { names = pack(known.name, known.queue), attempt = attempt, count = 0, waited = 0 }
          by_lane[key] = lane
        end
      end
      lane.count, lane.waited = lane.count + 1, lane.waited + (now > run_at and now - run_at or 0)
      -- Each array holds a command's arguments in pairs: field and value, or score and member.
      form, size = plain == 1 and simple and FIRST_RUN or GENERAL, size + 2
      states[size - 1], leased[size - 1] = id, score
      states[size] = spack(CLAIM, form, fence, #token, token) .. lane.attempt .. found[n]
      leased[size] = spack(WAKE_MEMBER, seq, id)

      specs = specs or (has_spec == 1 and call('HMGET', NS .. 'spec', unpack(ids, 1, #found)))
      local spec = specs and specs[n] or ''
      max_attempts = max_attempts ~= NONE and max_attempts or their_lanes[key].default_attempts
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
    their_lanes[key].taken = totals.count
    try_call('HINCRBY', tallies, 'started', format('%d', totals.count))
    try_call('HINCRBY', tallies, 'wait_time', format('%d', totals.waited))
  end
  meta.fence = count > 0 and first_fence + count - 1 or meta.fence
  return jobs, leased_ids
end

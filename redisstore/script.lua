-- Runs a batch of requests: one TIME, one MGET, and one SET for each bucket that
-- changed. The arithmetic repeats tokenbucket/bucket.go, operation for operation.
--
-- KEYS     every key of the batch, once
-- ARGV[1]  the caller's clock, then each request: a count of ops, and the ops
-- Reply    the clock that was used, then an answer to each op
--
-- All of it is packed, little-endian, in the layouts below. Times are in
-- microseconds, which a double holds exactly.

local CLOCK, COUNT = '<d', '<H'
-- kind, dry run, index in KEYS, cost, burst, count, period, slack, ban
local OP, OP_SIZE = '<BBHdddddd', 52
-- The same four bytes, then: slots, lease, holder; and padding.
local SLOT_OP = '<xxxxddc16'
-- verdict, used (or slots held), at, ban
local ANSWER = '<Bddd'
-- What is stored: format version, used, at, and the ban if there is one.
local VERSION, STORED, STORED_BANNED = 1, '<Bdd', '<Bddd'

local TAKE, CHECK, ADD, BAN, RESET, ACQUIRE, RELEASE = 0, 1, 3, 4, 5, 6, 8
local GRANTED, WITHHELD, CROWDED, NO_SLOT, TOO_EARLY, BANNED, TOO_COSTLY = 1, 2, 3, 4, 5, 6, 7
local MAX_AHEAD, MAX_BAN, MAX_EXACT = 1e6, 3.1536e14, 2 ^ 53

local call, pack, read, format, ceil = redis.call, struct.pack, struct.unpack, string.format, math.ceil
local keys, plan = KEYS, ARGV[1]

local now, offset = read(CLOCK, plan)
local time = redis.pcall('TIME')
local onServerClock = not time.err
if onServerClock then
  now = time[1] * 1e6 + time[2]
end

-- By index in KEYS: the stored value, and for a changed one its time to live.
local values, lifetimes = call('MGET', unpack(keys)), {}

-- Anything that this script would not have written is a full bucket.
local function decode(value)
  local version, used, at, ban
  if #value == 17 then
    version, used, at = read(STORED, value)
    ban = 0
  elseif #value == 25 then
    version, used, at, ban = read(STORED_BANNED, value)
  end
  if version == VERSION and used >= 0 and used < MAX_EXACT
      and at >= 0 and at < MAX_EXACT and ban >= 0 and ban <= MAX_BAN then
    return used, at, ban
  end
  return 0, 0, 0
end

-- A key's slots are a sorted set of holders, scored by the end of their lease.
local function onSlots(kind, key, position, admitted)
  local slots, lease, holder = read(SLOT_OP, plan, position)
  local held = redis.pcall('ZCARD', key)
  if type(held) == 'table' then
    if not string.find(held.err, 'WRONGTYPE', 1, true) then
      error(held.err)
    end
    call('DEL', key)
    held = 0
  end
  if kind == RELEASE then
    return GRANTED, held - call('ZREM', key, holder)
  end
  if kind == ACQUIRE then
    if held >= slots then
      held = held - call('ZREMRANGEBYSCORE', key, '-inf', format('%.0f', now))
    end
    if held >= slots then
      return NO_SLOT, held
    elseif not admitted then
      return WITHHELD, held
    end
  end
  held = held + call('ZADD', key, format('%.0f', now + lease), holder)
  call('PEXPIRE', key, format('%.0f', lease / 1000))
  return GRANTED, held
end

-- Runs the op at position, and returns its answer. A rehearsal changes nothing,
-- and returns whether the op would refuse its request.
local function step(position, admitted, rehearsal)
  local kind, dryRun, index, cost, burst, count, period, slack, banFor = read(OP, plan, position)
  if rehearsal and (dryRun == 1 or kind > CHECK and kind ~= ACQUIRE) then
    return false
  end
  if kind >= ACQUIRE then
    local verdict, held = onSlots(kind, keys[index], position, admitted)
    if rehearsal then
      return verdict == NO_SLOT
    end
    return pack(ANSWER, verdict, held, 0, 0)
  end

  local used, at, ban = 0, 0, 0
  if values[index] then
    used, at, ban = decode(values[index])
  end
  -- Callers' clocks disagree, and mending to each in turn would mint tokens.
  local changed = at > now + MAX_AHEAD and onServerClock
  if changed then
    at = now
  end

  local ceiling = burst + (slack > burst and slack or burst)
  local elapsed = now > at and now - at or 0
  local usedNow = (used < ceiling and used or ceiling) - elapsed * count / period
  if usedNow < 0 then
    usedNow = 0
  end
  local banNow = ban > elapsed and ban - elapsed or 0

  local verdict, commit = GRANTED, true
  if kind <= CHECK then
    commit = false
    if cost > burst then
      verdict = TOO_COSTLY
    elseif banNow > 0 then
      verdict = BANNED
    elseif cost == 0 or usedNow + cost <= burst + slack then
      if not admitted then
        verdict = WITHHELD
      elseif kind == TAKE and cost > 0 then
        usedNow, commit = usedNow + cost, true
      end
    elseif usedNow + cost <= burst then
      verdict = CROWDED
    elseif banFor > 0 then
      verdict, banNow, commit = BANNED, banFor, true
    else
      verdict = TOO_EARLY
    end
    if rehearsal then
      return verdict > WITHHELD
    end
  elseif kind == ADD then
    usedNow = math.max(0, math.min(usedNow + cost, ceiling))
  elseif kind == BAN then
    banNow = banFor
  elseif kind == RESET then
    usedNow, banNow = 0, 0
  else
    commit = false
  end

  if commit then
    used, at, ban = usedNow, at + elapsed, banNow
  end
  if commit or changed then
    values[index] = ban > 0 and pack(STORED_BANNED, VERSION, used, at, ban) or pack(STORED, VERSION, used, at)
    -- The key lives until the bucket is full again and no longer banned.
    local untilFull = count > 0 and (used < ceiling and used or ceiling) * period / count or 0
    local ahead = at - now < MAX_AHEAD and at - now or MAX_AHEAD
    lifetimes[index] = ahead + (ban > untilFull and ban or untilFull)
  end
  return pack(ANSWER, verdict, used, at, ban)
end

local reply, replies, size = { pack(CLOCK, now) }, 1, #plan
while offset <= size do
  local ops, first = read(COUNT, plan, offset)
  offset = first + ops * OP_SIZE
  local admitted = true
  if ops > 1 then
    for position = first, offset - 1, OP_SIZE do
      admitted = admitted and not step(position, false, true)
    end
  end
  for position = first, offset - 1, OP_SIZE do
    replies = replies + 1
    reply[replies] = step(position, admitted, false)
  end
end

-- A value and its expiry go in one command, since a script has no rollback. The
-- expiry is formatted here: some servers would send 100000000 as 1e+8.
local lastLifetime, millis
for index = 1, #keys do
  local lifetime = lifetimes[index]
  if lifetime then
    if lifetime ~= lastLifetime then
      lastLifetime, millis = lifetime, format('%.0f', lifetime > 1000 and ceil(lifetime / 1000) or 1)
    end
    call('SET', keys[index], values[index], 'PX', millis)
  end
end
return table.concat(reply)

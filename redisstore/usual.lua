-- The usual take from each kind of limit: one that is granted, on a key in good order.
-- These are shortcuts. Each gives what step.lua would, or nothing, and then step.lua decides.
--
-- Each takes a stored value, or false for none, and changes nothing. It returns the
-- value after so many takes, and how long that is to live, unless that has not changed.
--
-- None uses a local from outside itself: Redis would allocate each of those in every run.

local function takeFromBucket(value, now, times, cost, burst, count, period, slack)
  local VERSION, STORED = 1, '<Bdd'
  local ceiling, used = burst + (slack > burst and slack or burst), 0
  if value then
    if #value ~= 17 then
      return
    end
    local version, usedThen, at = struct.unpack(STORED, value)
    if not (version == VERSION and usedThen <= ceiling and at >= 0 and at <= now) then
      return
    end
    used = usedThen - (now - at) * count / period
    used = used > 0 and used or 0
  end
  for _ = 1, times do
    used = used + cost
  end
  if used <= burst + slack and cost <= burst and count > 0 then
    return struct.pack(STORED, VERSION, used, now), used * period / count
  end
end

-- number, from and length describe the period that the caller takes for the present one.
local function takeFromQuota(value, now, times, cost, count, period, slack, number, from, length)
  local STORED, MAX_COUNT, PERIODS_KEPT = '<Bdd', 999999999999999, 1.5 -- as in ledger.lua
  if now < from or now >= from + length then
    return
  end
  local stored, used, usedBefore = number % 256, 0, 0
  if value then
    if #value ~= 17 then
      return
    end
    stored, used, usedBefore = struct.unpack(STORED, value)
    if not (stored == number % 256 and used >= 0 and usedBefore >= 0 and usedBefore <= MAX_COUNT) then
      return
    end
  end
  local wanted = used
  for _ = 1, times do
    wanted = wanted + cost
  end
  if wanted > count + slack then
    return
  end
  local after = struct.pack(STORED, stored, used + times * cost, usedBefore)
  if value then
    return after
  end
  return after, from + length - now + period * PERIODS_KEPT
end

-- For a count of up to 64. The value is doubles: 0, then a stamp and tokens for each event.
local function takeFromExactWindow(value, now, times, cost, count, span, slack)
  local EXACT_UP_TO = 64
  local size = value and #value / 8 or 1
  if size % 2 ~= 1 or size > 1 + 2 * EXACT_UP_TO then
    return
  end
  value = value or struct.pack('<d', 0)
  local numbers = { struct.unpack('<' .. string.rep('d', size), value) }

  -- Go back from the newest event to the oldest that still counts.
  local wanted, later, oldest = 0, now, size + 1
  while oldest > 2 and not (numbers[oldest - 2] <= now - span) do
    oldest = oldest - 2
    local stamp, tokens = numbers[oldest], numbers[oldest + 1]
    if not (stamp < later and stamp % 1 == 0 and tokens > 0) then
      return
    end
    wanted, later = wanted + tokens, stamp
  end
  for _ = 1, times do
    wanted = wanted + cost
  end
  if wanted <= count + slack and numbers[1] == 0 and size - oldest < 2 * EXACT_UP_TO - 1 then
    return string.sub(value, 1, 8) .. string.sub(value, 8 * oldest - 7) .. struct.pack('<dd', now, times * cost), span
  end
end

-- For a larger count. The value is doubles: the length of a slice, a stamp, and the
-- tokens of that stamp and of each slice after it.
local function takeFromSlicedWindow(value, now, times, cost, count, span, slack)
  local SLICES, MAX_NUMBERS = 64, 160
  local slice = span >= SLICES and (span - span % SLICES) / SLICES or 1
  local present = math.ceil(now / slice) * slice
  value = value or struct.pack('<ddd', slice, present, 0)
  local size = #value / 8
  if size < 3 or size > MAX_NUMBERS or size % 1 ~= 0 then
    return
  end
  local numbers = { struct.unpack('<' .. string.rep('d', size), value) }
  local start = numbers[2]
  local gap = (present - start) / slice - (size - 3) -- slices from the newest to the present
  if not (numbers[1] == slice and start > 0 and gap >= 0 and gap % 1 == 0) then
    return
  end

  -- Find the oldest slice that still counts, and add up from the newest back to it.
  local oldest, wanted = 3, 0
  while oldest <= size and (start <= now - span or numbers[oldest] == 0) do
    oldest, start = oldest + 1, start + slice
  end
  for i = size, oldest, -1 do
    local tokens = numbers[i]
    if not (tokens >= 0) then
      return
    end
    wanted = wanted + tokens
  end
  for _ = 1, times do
    wanted = wanted + cost
  end
  if wanted > count + slack then
    return
  end

  local taken, lifetime = times * cost, present + span - now
  if oldest > size then
    return struct.pack('<ddd', slice, present, taken), lifetime
  end
  local head = struct.pack('<dd', slice, start)
  if gap == 0 then
    return head .. string.sub(value, 8 * oldest - 7, -9) .. struct.pack('<d', numbers[size] + taken)
  end
  return head .. string.sub(value, 8 * oldest - 7) .. string.rep('\0', 8 * (gap - 1)) .. struct.pack('<d', taken), lifetime
end

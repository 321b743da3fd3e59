-- Windows and quotas, as a module that step.lua loads if it meets any. The
-- arithmetic repeats tokenbucket/frame.go and ledger_step.go, operation for operation.
--
-- A ledger is read into two lists, of use and of a quota's extra. A list has stamps
-- and tokens in turn, oldest first: no stamp twice, and no tokens of zero.

local plan, now, values, write = ...
local pack, read, ceil, floor, min, max = struct.pack, struct.unpack, math.ceil, math.floor, math.min, math.max

-- The terms, as script.lua has them: kind, algorithm, cost, count, period, slack, ban,
-- and a quota's period: its number, start and length.
local TERMS = '<BxBdxxxxxxxxddddddd'
-- After an Add or a Repay: a count of parts, each with stamp, tokens, doubt and floor.
local COUNT, PART, PART_SIZE = '<H', '<dddd', 32
-- What a quota stores: its newer period's number modulo 256, then that period's use and
-- the use of the one before, then the extra of each if either has any.
local QUOTA_USED, QUOTA_EXTRA = '<Bdd', '<Bdddd'

local TAKE, CHECK_BAN, BAN, ADD, GRANT, REPAY, RESET = 0, 2, 4, 5, 6, 7, 8
local GRANTED, WITHHELD, CROWDED, TOO_EARLY, BANNED, TOO_COSTLY = 1, 2, 3, 5, 6, 7
local WINDOW = 1
-- How long after a period ends its use is kept, in periods: safely past the end of the next.
local PERIODS_KEPT = 1.5
local EXACT_UP_TO, MAX_NUMBERS, MAX_COUNT, MAX_EXACT = 64, 160, 999999999999999, 2 ^ 53

local function roundUp(n, grain)
  return ceil(n / grain) * grain
end

local function append(list, stamp, tokens)
  if tokens ~= 0 then
    local size = #list
    list[size + 1], list[size + 2] = stamp, tokens
  end
end

-- Adds up the tokens from one stamp to another, newest first.
local function sum(list, first, last)
  local total = 0
  for i = #list - 1, 1, -2 do
    if list[i] >= first and list[i] <= last then
      total = total + list[i + 1]
    end
  end
  return total
end

-- Returns a copy with the entries from one stamp to another. With a grain, it moves
-- each stamp up to a multiple of that, and merges those that meet.
local function between(list, first, last, grain)
  local kept, size = {}, 0
  for i = 1, #list, 2 do
    local stamp, tokens = list[i], list[i + 1]
    if stamp >= first and stamp <= last and tokens ~= 0 then
      stamp = grain and roundUp(stamp, grain) or stamp
      if kept[size - 1] == stamp then
        kept[size] = min(kept[size] + tokens, MAX_COUNT)
      else
        kept[size + 1], kept[size + 2], size = stamp, tokens, size + 2
      end
    end
  end
  return kept
end

-- plus and minus can leave tokens of zero, which between drops.
local function plus(list, stamp, tokens)
  local i = #list + 1
  while i > 1 and list[i - 2] >= stamp do
    i = i - 2
  end
  if list[i] ~= stamp then
    table.insert(list, i, stamp)
    table.insert(list, i + 1, 0)
  end
  list[i + 1] = max(-MAX_COUNT, min(list[i + 1] + tokens, MAX_COUNT))
end

local function minus(list, first, last, tokens)
  for i = 1, #list, 2 do
    if list[i] >= first and list[i] <= last then
      local taken = min(tokens, list[i + 1])
      list[i + 1], tokens = list[i + 1] - taken, tokens - taken
    end
  end
end

local function doubles(n)
  return '<' .. string.rep('d', n)
end

-- A window is stored as doubles. The first is its grain. If that is 0, a list follows.
-- Otherwise a stamp follows, and the tokens of that stamp and of each grain after it.
-- readWindow returns the list, or nil for anything that this script would not have written.
local function readWindow(value)
  local size = #value / 8
  if size < 3 or size > MAX_NUMBERS or size % 1 ~= 0 then
    return nil
  end
  local numbers, list, length, latest = { read(doubles(size), value) }, {}, 0, 0
  local grain = numbers[1]
  for i = 3, size, grain == 0 and 2 or 1 do
    local tokens = numbers[i]
    if tokens ~= 0 then
      local stamp = grain == 0 and numbers[i - 1] or numbers[2] + (i - 3) * grain
      if not (stamp > latest and stamp < MAX_EXACT and stamp % 1 == 0 and tokens > 0 and tokens <= MAX_COUNT) then
        return nil
      end
      list[length + 1], list[length + 2], length, latest = stamp, tokens, length + 2, stamp
    end
  end
  return list
end

-- Returns a window's stored value: by slices if there is a grain, or else as a list.
local function packWindow(list, grain)
  if #list == 0 then
    return ''
  elseif not grain then
    return pack(doubles(#list + 1), 0, unpack(list))
  end
  local numbers, size = { grain, list[1] }, 2
  for i = 1, #list, 2 do
    local at = 3 + (list[i] - list[1]) / grain
    for gap = size + 1, at - 1 do
      numbers[gap] = 0
    end
    numbers[at], size = list[i + 1], at
  end
  return pack(doubles(size), unpack(numbers))
end

-- Returns a quota's two lists, or nil for anything that this script would not have written.
-- Only the low byte of a period's number is stored, so it takes the nearest such period to the present.
local function readQuota(value, present)
  if #value ~= 17 and #value ~= 33 then
    return nil
  end
  local number, newer, older, newerExtra, olderExtra = read(#value == 17 and QUOTA_USED or QUOTA_EXTRA, value)
  if #value == 17 then
    newerExtra, olderExtra = 0, 0
  end
  if not (newer >= 0 and newer <= MAX_COUNT and older >= 0 and older <= MAX_COUNT
      and math.abs(newerExtra) <= MAX_COUNT and math.abs(olderExtra) <= MAX_COUNT) then
    return nil
  end
  number = present + (number - present + 128) % 256 - 128
  local used, extra = {}, {}
  append(used, number - 1, older)
  append(used, number, newer)
  append(extra, number - 1, olderExtra)
  append(extra, number, newerExtra)
  return used, extra
end

-- Returns a quota's stored value, and the number of the newer period in it.
local function packQuota(used, extra, present)
  local n = present
  if sum(used, n + 1, n + 1) ~= 0 or sum(extra, n + 1, n + 1) ~= 0 then
    n = n + 1
  end
  local newer, older, newerExtra, olderExtra = sum(used, n, n), sum(used, n - 1, n - 1), sum(extra, n, n), sum(extra, n - 1, n - 1)
  if newerExtra ~= 0 or olderExtra ~= 0 then
    return pack(QUOTA_EXTRA, n % 256, newer, older, newerExtra, olderExtra), n
  end
  return newer + older > 0 and pack(QUOTA_USED, n % 256, newer, older) or '', n
end

-- The rest works on one target at a time. These are its op's terms.
local kind, cost, count, slack, banFor, isWindow
-- This is its ledger: where it is stored and as what, its two lists, and whether they need writing.
local index, value, used, extra, mended, changed
-- This is its frame. present is the date of what is used now, and the entries from first to last count.
local present, first, last, grain, slice, span, periodEnd

local function dated(instant)
  return (instant <= 0 or instant >= present) and present or roundUp(instant, grain)
end

-- Fills in all of the above.
local function open(target)
  local algorithm, period, number, from, length
  kind, algorithm, cost, count, period, slack, banFor, number, from, length = read(TERMS, plan, target.terms)
  index = target.index
  value, isWindow, span, mended, changed = values[index] or '', algorithm == WINDOW, ceil(period), false, false
  if isWindow then
    slice = max(1, floor(span / EXACT_UP_TO))
    grain = count > EXACT_UP_TO and slice or 1
    present, first, last = roundUp(now, grain), now - span + 1, roundUp(now, slice)
    used = readWindow(value)
  else
    local turns = floor((now - from) / length)
    present, periodEnd = number + turns, from + (turns + 1) * length
    first, last, grain = present, present, 1
    used, extra = readQuota(value, present)
  end
  if not used then
    value, used, extra = '', {}, {}
  end
end

local function mendWindow(target)
  if #used > 0 and used[#used - 1] > last then
    local ahead = sum(used, last + 1, MAX_EXACT)
    used, mended = between(used, 0, last), true
    plus(used, present, ahead)
  elseif target.bucketUsed > 0 and sum(used, first, last) == 0 and dated(target.bucketAt) >= first then
    plus(used, dated(target.bucketAt), ceil(target.bucketUsed))
    mended = true
  end
  value = mended and packWindow(used) or value
end

-- Answers a Take, a Check or a CheckBan.
local function judge(target)
  local usedNow, allowed = sum(used, first, last), isWindow and count or max(0, count + sum(extra, first, last))
  local taken, takes = 0, kind == TAKE and target.admitted and target.banLeft == 0
  while takes and taken < target.times and usedNow + cost <= allowed + slack do
    usedNow, taken = usedNow + cost, taken + 1
  end
  if taken > 0 then
    plus(used, present, taken * cost)
    target.taken, changed = taken, true
  end
  if taken == target.times then -- all are granted
  elseif cost > count and usedNow + cost > allowed then
    target.verdict = TOO_COSTLY
  elseif target.banLeft > 0 then
    target.verdict = BANNED
  elseif kind == CHECK_BAN or usedNow + cost <= allowed + slack then
    target.verdict = target.admitted and GRANTED or WITHHELD
  elseif usedNow + cost <= allowed then
    target.verdict = CROWDED
  elseif banFor > 0 then
    target.verdict, target.startsBan = BANNED, true
  else
    target.verdict = TOO_EARLY
  end
end

-- Applies the parts of an Add or a Repay, which lie between two places in the plan.
local function amend(target, from, to)
  local refunded, expired = false, 0
  while from < to do
    local stamp, tokens, doubt, least
    stamp, tokens, doubt, least, from = read(PART, plan, from)
    stamp, changed, refunded = dated(stamp), true, refunded or tokens < 0
    if tokens >= 0 then
      plus(used, stamp, tokens)
    elseif not isWindow then
      minus(used, stamp, stamp, -tokens)
    elseif stamp >= first then
      minus(used, stamp, roundUp(stamp, slice), -tokens)
    end
    if doubt > 0 then
      local counted = isWindow and sum(used, first, last) or sum(used, stamp, stamp)
      plus(used, stamp, max(0, min(doubt, least - expired - counted)))
    elseif stamp < first then -- use that the later floors count has expired on the way
      expired = expired + least
    end
  end
  target.emptiesBucket = isWindow and refunded and target.bucketUsed > 0 and sum(used, first, last) == 0
end

-- Writes the ledger if it has changed, or if it was mended and the op is refused for now.
local function save(target)
  if changed and isWindow then
    used = between(used, first, last, grain > 1 and slice)
    local sliced = count > EXACT_UP_TO or #used > 2 * EXACT_UP_TO
    used = sliced and grain == 1 and between(used, first, last, slice) or used
    value = packWindow(used, sliced and slice)
    write(index, value, #used > 0 and used[#used - 1] + span - now or 0)
  elseif changed then
    -- The lifetime goes by the newer period, since a usual take in that period leaves it as it is.
    local newer
    value, newer = packQuota(used, extra, present)
    write(index, value, value ~= '' and periodEnd - now + span * (PERIODS_KEPT + newer - present) or 0)
  elseif mended and target.verdict > WITHHELD and target.verdict ~= TOO_COSTLY then
    write(index, value, used[#used - 1] + span - now, true)
  end
end

-- Runs an op on one target, which is a table with these fields:
--
--   terms, cursor          where the op's terms and any parts are in the plan
--   index                  its ledger's, in KEYS
--   times, admitted, rehearsal, wasReset, and bucketUsed, bucketAt and banLeft from its bucket
--
-- It moves cursor past the parts, and sets verdict, taken, startsBan and emptiesBucket.
-- It returns the ledger as the op sees it afterwards.
return function(target)
  open(target)
  local from
  if kind == ADD or kind == REPAY then
    local parts
    parts, from = read(COUNT, plan, target.cursor)
    target.cursor = from + parts * PART_SIZE
  end
  target.verdict, target.taken, target.startsBan, target.emptiesBucket = GRANTED, 0, false, false
  if isWindow then
    mendWindow(target)
  end
  if kind <= CHECK_BAN then
    judge(target)
  elseif target.rehearsal then -- the others refuse nothing
  elseif kind == REPAY and target.wasReset and isWindow then
    target.verdict = WITHHELD
  elseif kind == ADD or kind == REPAY then
    amend(target, from, target.cursor)
    target.startsBan = kind == REPAY and banFor > target.banLeft and not target.wasReset
  elseif kind == GRANT then
    plus(extra, present, cost)
    changed = true
  elseif kind == BAN then
    target.startsBan = true
  elseif kind == RESET and isWindow then
    used, changed = {}, true
  end
  if not target.rehearsal then
    save(target)
  end
  return value
end

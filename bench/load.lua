-- For wrk: sends the keys in turn, and ends with one line for the benchmark to read.
local requests, sent = {}, 0

function init(args)
  for n = 1, tonumber(args[1]) do
    requests[n] = wrk.format("GET", "/", { ["X-Key"] = string.format("%040d", n) })
  end
  local longestPause = tonumber(args[2])
  if longestPause > 0 then
    delay = function() return math.random(0, longestPause) end
  end
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end

function done(summary, latency)
  local e = summary.errors
  io.write(string.format("RESULT %d %d %d %d %d %d\n", summary.requests, summary.duration,
    e.connect + e.read + e.write + e.timeout, e.status, latency:percentile(50), latency:percentile(99)))
end

package redisstore

import (
	"context"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// virtualTime goes before the script, and puts TIME and expiry on the caller's
// clock. It keeps each value's deadline in eight bytes after it.
const virtualTime = `
local real, clock = redis, struct.unpack('<d', ARGV[1])
local redis = {}
function redis.pcall(command, ...)
  if command == 'TIME' then
    return { math.floor(clock / 1e6), clock % 1e6 }
  end
  return real.pcall(command, ...)
end
function redis.call(command, ...)
  if command == 'SET' then
    local key, value, _, millis = ...
    return real.call('SET', key, value .. struct.pack('<d', clock + millis * 1000))
  end
  local reply = real.call(command, ...)
  for i = 1, command == 'MGET' and #reply or 0 do
    local value = reply[i]
    reply[i] = value and not (EXPIRES and struct.unpack('<d', value, #value - 7) < clock) and value:sub(1, -9)
  end
  return reply
end
`

// UseVirtualTime runs the real script, in a real Redis, on a clock that a test moves.
func (s *Store) UseVirtualTime(now func() time.Time, expires bool) {
	setting := "local EXPIRES = false"
	if expires {
		setting = "local EXPIRES = true"
	}
	s.now, s.script = now, newScript(setting+virtualTime+scriptSource)
}

// UseClock sets the instance's clock, which the script takes only if TIME is refused.
func (s *Store) UseClock(now func() time.Time) { s.now = now }

// UseHeartbeat sets how often an idle node is probed.
func (s *Store) UseHeartbeat(every time.Duration) { s.heartbeat = every }

// SlotOf is the cluster slot of an ID.
var SlotOf = slotOf

// Queued returns the calls that wait behind a lone server's batch.
func (s *Store) Queued() int {
	s.single.mu.Lock()
	defer s.single.mu.Unlock()
	return len(s.single.queue)
}

// Unbatched returns an Apply, for one goroutine, that makes a script call of its own.
func (s *Store) Unbatched(client *redis.Client) func([]tokenbucket.Op, []tokenbucket.Result) error {
	b := newBatcher(s)
	return func(ops []tokenbucket.Op, results []tokenbucket.Result) error {
		return b.send(context.Background(), client, []*call{{ops: ops, results: results}})[0].err
	}
}

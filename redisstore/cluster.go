package redisstore

import (
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

const (
	slotCount    = 16384
	maxRedirects = 5
	refreshEvery = 30 * time.Second
	nodesToAsk   = 3
)

// A cluster knows which node owns each slot. go-redis's cluster client does not
// serve here: it holds a pipeline until its slowest node answers, sleeps between
// redirects, and keeps a dead master's slots for up to a minute.
type cluster struct {
	store  *Store
	owners [slotCount]atomic.Pointer[node] // changed under the store's mu
	stale  chan struct{}
}

// start sends everything to the first address until it knows better, which is
// right, if slow: that node redirects. It needs the store's mu.
func (c *cluster) start() {
	seed := c.store.nodeAt(c.store.connector.addrs[0])
	for slot := range c.owners {
		c.owners[slot].Store(seed)
	}
	c.store.spawn(c.follow)
}

// slotOf is Redis's CRC-16 of the hash tag.
func slotOf(id tokenbucket.ID) int {
	var room [16]byte
	tag, _ := id.AppendText(room[:0]) // never fails
	var crc uint16
	for _, b := range tag {
		x := crc>>8 ^ uint16(b)
		x ^= x >> 4
		crc = crc<<8 ^ x<<12 ^ x<<5 ^ x
	}
	return int(crc % slotCount)
}

// idOn returns an ID that n owns, if it owns any.
func (c *cluster) idOn(n *node) (id tokenbucket.ID) {
	for i := range uint32(16 * slotCount) {
		binary.BigEndian.PutUint32(id[:], i)
		if c.owners[slotOf(id)].Load() == n {
			break
		}
	}
	return id
}

// aboutSlots reports whether err comes from a working node that lacks the keys.
func aboutSlots(err error) bool {
	return redis.HasErrorPrefix(err, "MOVED ") || redis.HasErrorPrefix(err, "ASK ") || redis.HasErrorPrefix(err, "TRYAGAIN")
}

// redirect follows a MOVED or an ASK, after which nothing has run, and reports
// whether r's error was one.
func (c *cluster) redirect(from *node, r *run) bool {
	addr, moved := redis.IsMovedError(r.err)
	if !moved {
		var ask bool
		if addr, ask = redis.IsAskError(r.err); !ask {
			return false
		}
	}
	c.store.mu.Lock()
	defer c.store.mu.Unlock()
	to := c.store.nodeAt(completeAddr(addr, from.addr))
	if moved {
		c.owners[slotOf(r.calls[0].ops[0].Key.ID)].Store(to)
		nudge(c.stale)
	}
	for _, call := range r.calls {
		call.asking = !moved
		if call.redirects++; call.redirects > maxRedirects {
			call.fail(r.err)
		} else if !to.enqueue(call) {
			call.fail(ErrClosed)
		}
	}
	return true
}

// completeAddr fills in the host, which a node leaves out if it is its own or unknown.
func completeAddr(addr, speaker string) string {
	colon := strings.LastIndexByte(addr, ':')
	host := strings.Trim(addr[:max(0, colon)], "[]")
	if host == "" || host == "?" {
		host, _, _ = net.SplitHostPort(speaker)
	}
	return net.JoinHostPort(host, addr[colon+1:])
}

// follow keeps the owners up to date until the store is closed.
func (c *cluster) follow() {
	var reported string
	for {
		var refusal redis.Error
		if err := c.refresh(); errors.As(err, &refusal) {
			if problem := c.store.connector.diagnoseSlotMap(refusal); problem.Fix != reported {
				if reported = problem.Fix; reported != "" {
					c.store.hooks.Misconfigured(problem)
				}
			}
		}
		select {
		case <-c.store.closed:
			return
		case <-time.After(probeEvery):
		}
		select {
		case <-c.store.closed:
			return
		case <-c.stale:
		case <-time.After(refreshEvery):
		}
	}
}

// refresh asks a few nodes at once, so that a frozen one delays nothing, and
// takes the first answer. If that is out of date, redirects mend it.
func (c *cluster) refresh() error {
	type answer struct {
		from   string
		ranges []redis.ClusterSlot
		err    error
	}
	sources := c.sources()
	answers := make(chan answer, len(sources))
	for _, addr := range sources {
		c.store.workers.Go(func() {
			client := c.store.connector.connect(addr)
			ranges, err := client.ClusterSlots(context.Background()).Result() //nolint:staticcheck // Redis 6 has no CLUSTER SHARDS
			answers <- answer{addr, ranges, err}
			_ = client.Close()
		})
	}
	var errs error
	for range sources {
		a := <-answers
		if a.err == nil && len(a.ranges) > 0 {
			c.adopt(a.ranges, a.from)
			return nil
		}
		errs = errors.Join(errs, a.err)
	}
	return errs
}

// sources returns some nodes that are up, and the configured addresses if those are few.
func (c *cluster) sources() []string {
	var addrs []string
	for _, health := range c.store.Nodes() {
		if health.Up {
			addrs = append(addrs, health.Addr)
		}
	}
	if len(addrs) >= nodesToAsk {
		rand.Shuffle(len(addrs), func(i, j int) { addrs[i], addrs[j] = addrs[j], addrs[i] })
		return addrs[:nodesToAsk]
	}
	addrs = append(addrs, c.store.connector.addrs...)
	slices.Sort(addrs)
	return slices.Compact(addrs)
}

func (c *cluster) adopt(ranges []redis.ClusterSlot, speaker string) {
	c.store.mu.Lock()
	defer c.store.mu.Unlock()
	for _, r := range ranges {
		if len(r.Nodes) == 0 {
			continue
		}
		master := c.store.nodeAt(completeAddr(r.Nodes[0].Addr, speaker))
		for slot := max(0, r.Start); slot <= min(r.End, slotCount-1); slot++ {
			c.owners[slot].Store(master)
		}
	}
	inUse := map[*node]bool{}
	for slot := range c.owners {
		inUse[c.owners[slot].Load()] = true
	}
	for addr, n := range c.store.nodes {
		if !inUse[n] {
			delete(c.store.nodes, addr)
			n.retire()
		}
	}
}

// Package redisstore keeps token buckets in Redis, so that many processes hold
// one limit between them.
//
// A Lua script decides, atomically and on Redis's clock. Requests that arrive
// while a call is in flight leave together in the next one. A script that may
// have run is never sent again, and no caller waits longer than the timeout.
// After a few failures in a row, callers of that node get [ErrDown] at once,
// until a background probe finds it working. What to do then is the caller's choice.
package redisstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// MaxOps is the most ops that one Apply takes.
const MaxOps = maxBatch

// Errors of [Store.Apply], besides those of the network and of Redis. Only
// after ErrTimeout may the ops have run.
var (
	ErrTimeout = errors.New("no answer from Redis within the timeout")
	ErrDown    = errors.New("the Redis node is down")
	ErrBusy    = errors.New("too many ops wait for Redis")
	ErrClosed  = errors.New("the Redis store is closed")
)

// Store is a [tokenbucket.Store] on a Redis server, a Sentinel group or a Cluster.
//
// Where keys must share a cluster slot, the ops of a request are atomic only
// if their IDs are equal. The others run apart, and what one took is given back
// if another is refused.
type Store struct {
	connector *connector
	prefix    string
	timeout   time.Duration
	heartbeat time.Duration
	hooks     Hooks
	script    script
	now       func() time.Time // stands in where a server refuses TIME

	single  *node    // unless there is a cluster
	cluster *cluster // or nil
	// slotBound is set for a cluster, and at a lone server's first CROSSSLOT.
	slotBound atomic.Bool
	// usesSlots makes the probe try the commands that slots need.
	usesSlots atomic.Bool

	start   sync.Once
	workers sync.WaitGroup
	closed  chan struct{}
	mu      sync.Mutex
	nodes   map[string]*node
}

// New checks the options, and returns a store that has not yet touched the
// network. Close it when done.
func New(opts Options) (*Store, error) {
	opts.Prefix = cmp.Or(opts.Prefix, DefaultPrefix)
	opts.Timeout = cmp.Or(opts.Timeout, DefaultTimeout)
	connector, err := newConnector(opts)
	if err != nil {
		return nil, err
	}
	s := &Store{
		connector: connector,
		prefix:    opts.Prefix,
		timeout:   opts.Timeout,
		heartbeat: time.Minute,
		hooks:     opts.Hooks.withDefaults(),
		script:    newScript(scriptSource),
		now:       time.Now,
		closed:    make(chan struct{}),
		nodes:     map[string]*node{},
	}
	if opts.Cluster {
		s.cluster = &cluster{store: s, stale: make(chan struct{}, 1)}
		s.slotBound.Store(true)
	}
	return s, nil
}

// Start connects in the background, so that the first request finds a warm
// connection and a mistake in the options shows at once. Apply calls it too.
func (s *Store) Start() {
	s.start.Do(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.cluster != nil {
			s.cluster.start()
		} else {
			s.single = s.nodeAt(s.connector.name())
		}
	})
}

// Apply implements [tokenbucket.Store]. It returns within the timeout. If one
// shard of a cluster fails, the ops on the others still have their results.
func (s *Store) Apply(ctx context.Context, ops []tokenbucket.Op, results []tokenbucket.Result) error {
	clear(results)
	if len(ops) > MaxOps {
		return fmt.Errorf("%w: %d in one request, and the most is %d", ErrBusy, len(ops), MaxOps)
	}
	for i := range ops {
		if err := ops[i].Validate(); err != nil {
			return err
		}
		if ops[i].Kind.OnSlots() {
			s.usesSlots.Store(true)
		}
	}
	s.Start()
	r := s.newRequest()
	defer r.recycle()
	split, err := r.run(ctx, ops, results)
	if split {
		r.giveBack(ctx, ops, results)
	}
	return err
}

// Timeout returns the longest that Apply waits.
func (s *Store) Timeout() time.Duration { return s.timeout }

// Up reports whether the node that holds id's buckets is thought to work.
func (s *Store) Up(id tokenbucket.ID) bool {
	s.Start()
	return !s.owner(id).down.Load()
}

// Nodes returns the health of each node in use, in order of address.
func (s *Store) Nodes() []Health {
	s.mu.Lock()
	defer s.mu.Unlock()
	var all []Health
	for _, addr := range slices.Sorted(maps.Keys(s.nodes)) {
		all = append(all, s.nodes[addr].health())
	}
	return all
}

// Close sends what is queued, and returns once every connection is closed.
func (s *Store) Close() {
	s.mu.Lock()
	if !s.isClosed() {
		close(s.closed)
	}
	for _, n := range s.nodes {
		n.retire()
	}
	s.mu.Unlock()
	s.workers.Wait()
}

func (s *Store) isClosed() bool { return isClosed(s.closed) }

func isClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}

func (s *Store) owner(id tokenbucket.ID) *node {
	if s.cluster != nil {
		return s.cluster.owners[slotOf(id)].Load()
	}
	return s.single
}

// route queues c at the node that owns its keys.
func (s *Store) route(c *call) {
	for !s.owner(c.ops[0].Key.ID).enqueue(c) {
		// A cluster retires a node only after its slots have new owners.
		if s.isClosed() {
			c.fail(ErrClosed)
			return
		}
	}
}

// nodeAt returns the node at addr, starting it if it is new. It needs s.mu.
func (s *Store) nodeAt(addr string) *node {
	n := s.nodes[addr]
	if n == nil {
		n = newNode(s, addr)
		s.nodes[addr] = n
		if !s.spawn(n.serve) {
			n.retire()
		}
	}
	return n
}

// spawn starts a goroutine that Close waits for, unless it is too late. It needs s.mu.
func (s *Store) spawn(work func()) bool {
	if s.isClosed() {
		return false
	}
	s.workers.Go(work)
	return true
}

var _ tokenbucket.Store = (*Store)(nil)

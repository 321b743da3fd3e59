package redisstore

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// maxQueue bounds the calls that wait for one node.
const maxQueue = 16384

// A node is one Redis server, with a queue of calls and a goroutine that sends
// them. One batch is in flight at a time, and the next forms meanwhile, so no
// timer holds a lone request back.
type node struct {
	store   *Store
	addr    string
	wake    chan struct{}
	retired chan struct{}
	down    atomic.Bool

	// These belong to the goroutine.
	client   *redis.Client
	batcher  *batcher
	answered bool           // ever, which rules out some mistakes in the options
	suspect  tokenbucket.ID // of the last run that failed

	mu          sync.Mutex
	queue       []*call
	stumbles    int
	lastStumble time.Time
	changed     time.Time
	problem     Problem
}

func newNode(store *Store, addr string) *node {
	return &node{
		store: store, addr: addr, batcher: newBatcher(store), changed: time.Now(),
		wake: make(chan struct{}, 1), retired: make(chan struct{}),
	}
}

// enqueue takes charge of c, unless the node is retired.
func (n *node) enqueue(c *call) bool {
	c.node.Store(n)
	n.mu.Lock()
	defer n.mu.Unlock()
	switch {
	case isClosed(n.retired):
		return false
	case n.down.Load():
		c.fail(ErrDown)
	case len(n.queue) >= maxQueue:
		c.fail(ErrBusy)
	default:
		if n.queue = append(n.queue, c); len(n.queue) == 1 {
			nudge(n.wake)
		}
	}
	return true
}

func nudge(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}

// retire makes the node finish its queue and stop.
func (n *node) retire() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !isClosed(n.retired) {
		close(n.retired)
		nudge(n.wake)
	}
}

func (n *node) serve() {
	n.client = n.store.connector.connect(n.addr)
	defer func() { _ = n.client.Close() }() // a probe replaces the client
	if err := n.probe(); err != nil {
		n.markDown(err)
	}
	var batch []*call
	for {
		if n.down.Load() && !n.awaitRecovery() {
			return
		}
		last := isClosed(n.retired) // read first, so that no call is left behind
		switch batch = n.dequeue(batch[:0]); {
		case len(batch) > 0:
			n.send(batch)
			clear(batch)
		case last:
			return
		default:
			<-n.wake
		}
	}
}

// dequeue moves up to maxBatch ops from the queue to batch.
func (n *node) dequeue(batch []*call) []*call {
	n.mu.Lock()
	defer n.mu.Unlock()
	taken, ops := 0, 0
	for _, c := range n.queue {
		if !c.moot() {
			if ops += len(c.ops); ops > maxBatch {
				break
			}
			batch = append(batch, c)
		}
		taken++
	}
	n.queue = slices.Delete(n.queue, 0, taken)
	return batch
}

func (n *node) send(batch []*call) {
	sent := time.Now()
	runs := n.batcher.send(n.client, batch)
	took := time.Since(sent)
	n.store.hooks.RoundTrip(took)

	inTime := false
	for i := range runs {
		if r := &runs[i]; r.err != nil {
			n.failed(r, sent)
		} else {
			n.answered = true
			inTime = n.deliver(r.calls, took) || inTime
		}
	}
	if inTime {
		n.steadied()
	}
}

// deliver reports whether any caller was still waiting.
func (n *node) deliver(calls []*call, age time.Duration) (awaited bool) {
	for _, c := range calls {
		if !c.ended.CompareAndSwap(false, true) {
			continue
		}
		for i := range c.ops {
			n.store.hooks.Reported(&c.ops[i], c.results[i], age)
		}
		c.done <- struct{}{}
		awaited = true
	}
	return awaited
}

// failed ends a run's calls, or sends them on, and holds the error against the
// node unless it is about where these keys live.
func (n *node) failed(r *run, sent time.Time) {
	var refusal redis.Error
	n.suspect = r.calls[0].ops[0].Key.ID
	switch {
	case n.store.cluster != nil && n.store.cluster.redirect(n, r):
		return
	case redis.HasErrorPrefix(r.err, "CROSSSLOT"):
		n.store.slotBound.Store(true)
	case redis.HasErrorPrefix(r.err, "TRYAGAIN"):
	case errors.As(r.err, &refusal), errors.Is(r.err, errGarbled):
		// The server says itself that it is unfit. Counting would never get there:
		// out of memory, for one, it still answers every batch that writes nothing.
		n.markDown(r.err)
	default:
		n.stumbled(sent, r.err)
	}
	for _, c := range r.calls {
		c.fail(r.err)
	}
}

package redisstore

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// maxQueue bounds the ops that wait for one node.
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

	// sending is held by whoever uses the connection, and covers these.
	sending  sync.Mutex
	warm     bool // the last batch went well
	client   *redis.Client
	batcher  *batcher
	answered bool           // ever, which rules out some mistakes in the options
	suspect  tokenbucket.ID // of the last run that failed

	mu          sync.Mutex
	queue       []*call
	queuedOps   int
	roundTrip   time.Duration // of the last batch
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
	case n.overloaded():
		c.fail(ErrBusy)
	default:
		n.queuedOps += len(c.ops)
		if n.queue = append(n.queue, c); len(n.queue) == 1 {
			nudge(n.wake)
		}
	}
	return true
}

// overloaded also reports a queue that is too long to be answered in time. Left
// to grow, it would time every caller out, and pass for an outage. It needs n.mu.
func (n *node) overloaded() bool {
	batchesAhead := time.Duration(n.queuedOps / maxBatch)
	return n.queuedOps >= maxQueue || batchesAhead > 0 && (batchesAhead+2)*n.roundTrip > n.store.timeout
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
	n.sending.Lock()
	defer n.sending.Unlock()
	n.client = n.store.connector.connect(n.addr)
	defer func() { _ = n.client.Close() }() // a probe replaces the client
	if err := n.probe(); err != nil {
		n.markDown(err)
	}
	heartbeat := time.NewTicker(n.store.heartbeat)
	defer heartbeat.Stop()
	var batch []*call
	for {
		if n.down.Load() && !n.awaitRecovery() {
			return
		}
		last := isClosed(n.retired) // read first, so that no call is left behind
		switch batch = n.dequeue(batch[:0]); {
		case len(batch) > 0:
			n.send(context.Background(), batch) // the socket timeouts bound it
			clear(batch)
		case last:
			return
		default:
			n.rest(heartbeat.C)
		}
	}
}

// rest leaves the connection to callers until there is work. The heartbeat keeps
// it open through a quiet night, so that no request pays for a handshake.
func (n *node) rest(heartbeat <-chan time.Time) {
	n.sending.Unlock()
	select {
	case <-n.wake:
		n.sending.Lock()
	case <-heartbeat:
		if n.sending.Lock(); n.probe() == nil {
			return
		}
		if err := n.reconnect(); err != nil {
			n.markDown(err)
		}
	}
}

// sendNow lets a caller that finds the node idle send its own call, which saves
// two switches of goroutine: a sixth of a round trip on loopback. It leaves a
// cold connection to the node's goroutine, whose handshake has no such deadline.
func (n *node) sendNow(c *call, deadline time.Time) bool {
	if !n.sending.TryLock() {
		return false
	}
	defer n.sending.Unlock()
	n.mu.Lock()
	idle := len(n.queue) == 0 && !n.down.Load() && !isClosed(n.retired)
	n.mu.Unlock()
	if !idle || !n.warm {
		return false
	}
	ctx, cancel := context.WithDeadline(context.Background(), deadline)
	defer cancel()
	c.node.Store(n)
	n.send(ctx, []*call{c})
	return true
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
		n.queuedOps -= len(c.ops)
	}
	n.queue = slices.Delete(n.queue, 0, taken)
	return batch
}

func (n *node) send(ctx context.Context, batch []*call) {
	sent := time.Now()
	runs := n.batcher.send(ctx, n.client, batch)
	took := time.Since(sent)
	n.store.hooks.RoundTrip(took)

	answered := false
	n.warm = true
	for i := range runs {
		if r := &runs[i]; r.err != nil {
			n.warm = false
			n.failed(r, sent)
		} else {
			n.answered, answered = true, true
			n.deliver(r.calls, took)
		}
	}
	if answered {
		n.answeredIn(took)
	}
}

func (n *node) deliver(calls []*call, age time.Duration) {
	for _, c := range calls {
		if !c.ended.CompareAndSwap(false, true) {
			continue
		}
		for i := range c.ops {
			n.store.hooks.Reported(&c.ops[i], c.results[i], age)
		}
		c.done <- struct{}{}
	}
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
	case errors.Is(r.err, os.ErrDeadlineExceeded), errors.Is(r.err, context.DeadlineExceeded):
		r.err = ErrTimeout
		fallthrough
	default:
		n.stumbled(sent, r.err)
	}
	for _, c := range r.calls {
		c.fail(r.err)
	}
}

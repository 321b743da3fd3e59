package redisstore

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// A call is the ops of a request that run together, atomically. It has its own
// copy of them, since its caller may give up and leave.
type call struct {
	ops     []tokenbucket.Op
	results []tokenbucket.Result
	places  []int // of the ops in their request
	err     error

	alone     bool // in a run of its own
	asking    bool // follows an ASK redirect
	redirects int
	node      atomic.Pointer[node]

	// ended is set by whoever is first: the node to answer, or the caller to leave.
	ended atomic.Bool
	done  chan struct{}
}

var callPool = sync.Pool{New: func() any { return &call{done: make(chan struct{}, 1)} }}

func (c *call) add(op *tokenbucket.Op, place int) {
	c.ops, c.places = append(c.ops, *op), append(c.places, place)
	c.results = append(c.results, tokenbucket.Result{})
}

func (c *call) fail(err error) {
	if c.ended.CompareAndSwap(false, true) {
		c.err = err
		c.done <- struct{}{}
	}
}

// moot reports whether c is a decision that its caller has since made without Redis.
func (c *call) moot() bool {
	if !c.ended.Load() {
		return false
	}
	kind := c.ops[0].Kind
	return kind == tokenbucket.Take || kind == tokenbucket.Check || kind == tokenbucket.Acquire
}

func (c *call) recycle() {
	c.ops, c.results, c.places = c.ops[:0], c.results[:0], c.places[:0]
	c.err, c.alone, c.asking, c.redirects = nil, false, false, 0
	c.ended.Store(false)
	callPool.Put(c)
}

// A request is one Apply: its calls, and the one timeout that they share.
type request struct {
	store   *Store
	started time.Time
	timer   *time.Timer
	gaveUp  error
	calls   []*call
}

var requestPool = sync.Pool{New: func() any { return &request{timer: time.NewTimer(tokenbucket.Never)} }}

func (s *Store) newRequest() *request {
	r := requestPool.Get().(*request)
	r.store, r.started, r.gaveUp = s, time.Now(), nil
	r.timer.Reset(s.timeout)
	return r
}

func (r *request) recycle() {
	r.timer.Stop()
	r.store = nil
	requestPool.Put(r)
}

// run returns whether the ops went in more than one call, and the first error.
func (r *request) run(ctx context.Context, ops []tokenbucket.Op, results []tokenbucket.Result) (split bool, err error) {
	r.split(ops, nil, false)
	if !r.sendNow(ctx) {
		r.route(0)
	}
	for next := 0; next < len(r.calls); { // a call can split into more
		c := r.calls[next]
		next++
		if !r.await(ctx, c) {
			if err == nil {
				err = r.gaveUp
			}
			continue
		}
		switch {
		case c.err == nil:
			for j, place := range c.places {
				results[place] = c.results[j]
			}
		case r.gaveUp == nil && redis.HasErrorPrefix(c.err, "CROSSSLOT"):
			r.route(r.split(c.ops, c.places, false))
		case r.gaveUp == nil && redis.HasErrorPrefix(c.err, "TRYAGAIN") && !c.alone:
			// While a slot migrates, only single keys are served.
			r.route(r.split(c.ops, c.places, true))
		case err == nil:
			err = c.err
		}
		c.recycle()
	}
	split = len(r.calls) > 1
	clear(r.calls)
	r.calls = r.calls[:0]
	return split, err
}

// split adds ops in as few calls as the server allows, and returns the index of
// the first. Nil places are 0, 1, 2...
func (r *request) split(ops []tokenbucket.Op, places []int, alone bool) int {
	first, slotBound := len(r.calls), r.store.slotBound.Load()
	for i := range ops {
		shared := slices.IndexFunc(r.calls[first:], func(c *call) bool {
			return !alone && (!slotBound || c.ops[0].Key.ID == ops[i].Key.ID)
		})
		if shared < 0 {
			shared = len(r.calls) - first
			r.calls = append(r.calls, callPool.Get().(*call))
		}
		place := i
		if places != nil {
			place = places[i]
		}
		r.calls[first+shared].add(&ops[i], place)
		r.calls[first+shared].alone = alone
	}
	return first
}

// sendNow is only for a lone call, with the whole timeout before it and a caller that cannot leave.
func (r *request) sendNow(ctx context.Context) bool {
	return len(r.calls) == 1 && !r.started.IsZero() && ctx.Done() == nil &&
		r.store.owner(r.calls[0].ops[0].Key.ID).sendNow(r.calls[0], r.started.Add(r.store.timeout))
}

func (r *request) route(first int) {
	for _, c := range r.calls[first:] {
		r.store.route(c)
	}
}

// await reports whether c came back. If not, c stays with its node.
func (r *request) await(ctx context.Context, c *call) bool {
	if r.gaveUp == nil {
		select {
		case <-c.done:
			return true
		case <-r.timer.C:
			r.gaveUp = ErrTimeout
		case <-ctx.Done():
			r.gaveUp = ctx.Err()
		}
	}
	if !c.ended.CompareAndSwap(false, true) {
		<-c.done
		return true
	}
	// A caller that leaves early says nothing about the node.
	if !r.started.IsZero() && ctx.Err() == nil {
		c.node.Load().stumbled(r.started, ErrTimeout)
	}
	return false
}

// giveBack undoes the ops that one call granted when another call refused.
func (r *request) giveBack(ctx context.Context, ops []tokenbucket.Op, results []tokenbucket.Result) {
	refused := false
	for i := range ops {
		refused = refused || results[i].Refuses(&ops[i])
	}
	if !refused {
		return
	}
	var undo []tokenbucket.Op
	for i := range ops {
		op, took := ops[i].Undo()
		if results[i].Verdict != tokenbucket.Granted || !took && op.Kind != tokenbucket.Check {
			continue
		}
		results[i] = results[i].Undone(&ops[i])
		if took {
			undo = append(undo, op)
		}
	}
	// The time may be up already, through no fault of these nodes. The refusal
	// stands whatever they answer, and what is queued is still sent.
	r.started = time.Time{}
	_, _ = r.run(ctx, undo, make([]tokenbucket.Result, len(undo)))
}

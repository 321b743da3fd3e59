package limiter

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/redisstore"
	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// An exchange is the ops that a request has put to Redis, and their receiver. It
// outlives the request if an answer is late.
type exchange struct {
	outbox    *outbox
	questions []question
	sent      time.Time

	// waiting counts the questions that are neither reported nor overdue. The last one signals done.
	waiting atomic.Int32
	done    chan struct{}
	// incomplete says that some question has had no usable answer in time.
	// lost says that one's answer will never come, though Redis may have run it.
	incomplete, lost atomic.Bool

	// request is nil for an operator's command, which has no fallback. It may be used only within concluded.
	request   *request
	concluded sync.Once
}

// A question is one op of an exchange. Once sent, it is under its key's shard of the outbox.
type question struct {
	zone *Zone
	op   tokenbucket.Op

	fate   tokenbucket.Fate
	result tokenbucket.Result
	cause  error
	// overdue says that the request no longer waits, and abandoned that it has
	// been decided without this answer.
	overdue, abandoned bool
	// owed says that the fallback has put the cost of an op in flight into the outbox.
	owed bool
	// stale says that Redis refused while it still counted what it was due to get back.
	stale bool
	// lease is that of an abandoned Acquire, once the request has made it.
	lease *lease
}

// newExchange returns the request's exchange, empty.
func (r *request) newExchange() *exchange {
	if r.exchange == nil {
		r.exchange = &exchange{request: r, done: make(chan struct{}, 1)}
	}
	r.exchange.outbox, r.exchange.questions = r.limiter.outbox, r.exchange.questions[:0]
	return r.exchange
}

func (ex *exchange) add(z *Zone, op *tokenbucket.Op) {
	ex.questions = append(ex.questions, question{zone: z, op: *op})
	ex.waiting.Add(1)
}

// ask sends the questions' ops, and waits until each is reported or overdue.
func (ex *exchange) ask(store tokenbucket.Remote, ops []tokenbucket.Op) {
	ex.sent = time.Now()
	store.Send(ops, ex)
	<-ex.done
}

// Overdue implements tokenbucket.Receiver.
func (ex *exchange) Overdue(i int, cause error) {
	q := &ex.questions[i]
	shard := ex.outbox.shardOf(q.op.Key.ID)
	shard.mu.Lock()
	q.overdue, q.cause = true, cause
	shard.mu.Unlock()
	ex.incomplete.Store(true)
	ex.stopWaiting()
}

// Receive implements tokenbucket.Receiver.
func (ex *exchange) Receive(i int, report tokenbucket.Report) {
	q := &ex.questions[i]
	shard := ex.outbox.shardOf(q.op.Key.ID)
	shard.mu.Lock()
	q.fate, q.result = report.Fate, report.Result
	switch {
	case q.abandoned:
		ex.outbox.takeLateReport(q, report)
	case report.Fate == tokenbucket.Answered:
		ex.outbox.takeAnswer(q, ex.sent, report)
		if q.stale {
			ex.incomplete.Store(true)
		}
	default:
		q.cause = report.Cause
		ex.incomplete.Store(true)
		if report.Fate == tokenbucket.Unknown {
			ex.lost.Store(true)
		}
	}
	awaited := !q.overdue
	shard.mu.Unlock()
	if awaited {
		ex.stopWaiting()
	} else if ex.waiting.Load() == 0 {
		ex.concludeIfLost()
	}
}

// concludeIfLost decides a request with a lost answer here, without waiting for its goroutine.
// The key's next report may count the lost take. If the fallback came after that, it would count it again.
func (ex *exchange) concludeIfLost() {
	if ex.lost.Load() && ex.request != nil {
		ex.conclude()
	}
}

// conclude decides the request of an incomplete exchange, once no question is awaited.
// Only the first call does so, and a later one waits for it.
func (ex *exchange) conclude() { ex.concluded.Do(ex.request.decideIncomplete) }

// errStale is the cause given for a stale refusal. It counts as an overload, since the link
// could not bring the outbox in time.
var errStale = fmt.Errorf("a refusal came from before Redis had the key's outbox: %w", redisstore.ErrBusy)

// discardStaleAnswers treats each stale refusal as not sent, and with it each op that
// was withheld for it. None has taken anything. It needs the keys' shards of the outbox.
func (ex *exchange) discardStaleAnswers() {
	if !slices.ContainsFunc(ex.questions, func(q question) bool { return q.stale }) {
		return
	}
	for i := range ex.questions {
		if q := &ex.questions[i]; q.stale || q.result.Verdict == tokenbucket.Withheld {
			q.fate, q.cause = tokenbucket.NotSent, errStale
		}
	}
}

// stopWaiting counts one question off, and signals done after the last.
func (ex *exchange) stopWaiting() {
	if ex.waiting.Add(-1) == 0 {
		ex.concludeIfLost()
		ex.done <- struct{}{}
	}
}

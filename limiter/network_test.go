package limiter

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/redisstore"
	tb "github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// This file simulates the way to a store, for tests on synctest's clock. The store
// behind it is the real Memory, which the contract suite holds equal to Redis.

// A weather is what a network does to the calls that are sent meanwhile.
type weather uint8

const (
	fair       weather = iota
	down               // nothing is sent
	frozen             // calls wait, and those that are not yet overdue run at the thaw
	slowAnswer         // calls run at once, and their answers wait
	lossy              // some calls are lost, before or after they ran
	overloaded         // some calls are turned away
)

const (
	simTimeout = redisstore.DefaultTimeout
	simLatency = 2 * time.Millisecond
)

// A server is the store that instances share, and a record of what it could not vouch for.
type server struct {
	*tb.Memory

	mu sync.Mutex
	// unknown sums, for each key, the tokens in ops whose fate was unknown.
	unknown map[tb.Key]float64
	// lostTakes has, for each key, when a granted take went unanswered, or a refund was lost.
	lostTakes map[tb.Key][]time.Time
	// permits has the keys with a permit held.
	permits map[tb.Key]bool
	// watcher sees each op that runs, if it is set.
	watcher func(tb.Op)
}

func (s *server) watch(watcher func(tb.Op)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.watcher = watcher
}

func newServer() *server {
	return &server{Memory: tb.NewMemory(0), unknown: map[tb.Key]float64{}, lostTakes: map[tb.Key][]time.Time{}, permits: map[tb.Key]bool{}}
}

func (s *server) run(ops []tb.Op) []tb.Result {
	results, _ := s.runWithLedgers(ops)
	return results
}

func (s *server) runWithLedgers(ops []tb.Op) (results []tb.Result, ledgers []tb.Ledger) {
	s.mu.Lock()
	defer s.mu.Unlock()
	results = make([]tb.Result, len(ops))
	if err := s.Apply(context.Background(), ops, results); err != nil {
		panic(err) // the limiter must build no invalid op
	}
	for i, op := range ops {
		if op.Kind.OnPermits() && results[i].Used > 0 {
			s.permits[op.Key] = true
		} else if op.Kind.OnPermits() {
			delete(s.permits, op.Key)
		}
		ledgers = append(ledgers, s.Ledger(&op))
		if s.watcher != nil {
			s.watcher(op)
		}
	}
	return results, ledgers
}

// noteUnknown notes ops whose fate is unknown, with their results if they ran.
func (s *server) noteUnknown(ops []tb.Op, results []tb.Result) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, op := range ops {
		parts := op.Parts()
		if parts == nil {
			parts = []tb.Part{{Cost: op.Cost}}
		}
		for _, p := range parts {
			s.unknown[op.Key] += math.Abs(p.Cost) + p.Doubt
			if results == nil && p.Cost < 0 || results != nil && took(&op, results[i]) > 0 {
				s.lostTakes[op.Key] = append(s.lostTakes[op.Key], time.Now())
			}
		}
	}
}

func (s *server) state(z *Zone, key string) tb.Result {
	return s.run([]tb.Op{{Kind: tb.Peek, Key: tb.Key{Zone: z.policy.Name, ID: z.ID(key)}, Limit: z.policy.Limit}})[0]
}

func (s *server) used(z *Zone, key string) int { return int(math.Round(s.state(z, key).Used)) }

// A network is one instance's way to the server. It is a tb.Remote that keeps the
// promises of redisstore: order, one report for each op, and a bounded wait.
type network struct {
	server *server
	// bySlot makes ops with different IDs run apart, as on a cluster.
	bySlot bool

	mu      sync.Mutex
	random  *rand.Rand
	weather weather
	since   time.Time     // of the weather
	cleared chan struct{} // closed when the weather next changes
	last    *simCall
}

func newNetwork(s *server, seed uint64) *network {
	last := newSimCall(nil, 0)
	close(last.passed)
	close(last.done)
	return &network{server: s, random: rand.New(rand.NewPCG(seed, 1)), since: time.Now(), cleared: make(chan struct{}), last: last}
}

func (n *network) set(w weather) {
	n.mu.Lock()
	defer n.mu.Unlock()
	close(n.cleared)
	n.weather, n.since, n.cleared = w, time.Now(), make(chan struct{})
}

// fairFor returns how long the weather has been fair.
func (n *network) fairFor() time.Duration {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.weather != fair {
		return 0
	}
	return time.Since(n.since)
}

func (n *network) Now() time.Time         { return time.Now() }
func (n *network) Timeout() time.Duration { return simTimeout }
func (n *network) ServerOf(tb.ID) string  { return "simulated" }

func (n *network) Up(tb.ID) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	silent := n.weather == frozen || n.weather == slowAnswer
	return n.weather != down && (!silent || time.Since(n.since) < 3*simTimeout)
}

func (n *network) Send(ops []tb.Op, receiver tb.Receiver) {
	var calls []*simCall
	for i, op := range ops {
		if len(calls) == 0 || n.bySlot && op.Key.ID != ops[i-1].Key.ID {
			calls = append(calls, newSimCall(receiver, i))
		}
		c := calls[len(calls)-1]
		c.ops = append(c.ops, op)
	}
	for _, c := range calls {
		n.send(c)
	}
}

func (n *network) send(c *simCall) {
	if !n.Up(tb.ID{}) {
		c.report(tb.NotSent, nil, redisstore.ErrDown)
		return
	}
	n.mu.Lock()
	c.weather, c.cleared, c.luck, c.sent = n.weather, n.cleared, n.random.IntN(4), time.Now()
	if c.weather == overloaded && c.luck < 2 {
		n.mu.Unlock()
		c.report(tb.NotSent, nil, redisstore.ErrBusy)
		return
	}
	before := n.last
	n.last = c
	n.mu.Unlock()

	timer := time.AfterFunc(simTimeout, c.overdue)
	go func() {
		defer timer.Stop()
		<-before.passed
		fate, results := c.travel(n.server)
		close(c.passed)
		<-before.done
		c.travelBack(fate, results)
		close(c.done)
	}()
}

// A simCall is ops that run together.
type simCall struct {
	ops      []tb.Op
	first    int // the index of ops[0] in its request
	receiver tb.Receiver
	ledgers  []tb.Ledger

	// A report's Age is from ran. A real store knows only sent, and so gives its
	// fallback the refill of up to one round trip more.
	sent, ran time.Time
	weather   weather
	cleared   chan struct{}
	luck      int // from 0 to 3

	// passed is closed when the server is past the call, and done when it has been reported.
	passed, done chan struct{}

	mu       sync.Mutex
	reported bool
}

func newSimCall(receiver tb.Receiver, first int) *simCall {
	return &simCall{receiver: receiver, first: first, passed: make(chan struct{}), done: make(chan struct{})}
}

var errLost = errors.New("the connection broke")

// travel takes the call to the server, which may run it.
func (c *simCall) travel(s *server) (tb.Fate, []tb.Result) {
	time.Sleep(time.Until(c.sent.Add(simLatency)))
	if c.weather == frozen {
		<-c.cleared
	}
	c.ran = time.Now()
	switch {
	case time.Since(c.sent) > simTimeout+simLatency: // past its deadline
		return tb.NotSent, nil
	case c.weather == lossy && c.luck < 2:
		var results []tb.Result
		if c.luck == 0 {
			results = s.run(c.ops)
		}
		s.noteUnknown(c.ops, results)
		return tb.Unknown, nil
	default:
		var results []tb.Result
		results, c.ledgers = s.runWithLedgers(c.ops)
		return tb.Answered, results
	}
}

func (c *simCall) travelBack(fate tb.Fate, results []tb.Result) {
	if c.weather == slowAnswer {
		<-c.cleared
	}
	if fate == tb.Unknown && len(c.ops)%2 == 0 { // some are overdue first
		time.Sleep(time.Until(c.sent.Add(2 * simTimeout)))
	}
	c.report(fate, results, errLost)
}

func (c *simCall) overdue() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := 0; i < len(c.ops) && !c.reported; i++ {
		c.receiver.Overdue(c.first+i, redisstore.ErrTimeout)
	}
}

func (c *simCall) report(fate tb.Fate, results []tb.Result, cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.reported = true
	for i := range c.ops {
		report := tb.Report{Fate: fate, Cause: cause}
		if fate == tb.Answered {
			report.Result, report.Ledger, report.Age = results[i], c.ledgers[i], time.Since(c.ran)
		}
		c.receiver.Receive(c.first+i, report)
	}
}

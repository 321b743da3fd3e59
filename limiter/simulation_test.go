package limiter

import (
	"flag"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/internal/testbed"
	tb "github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

var seeds = flag.Uint64("seeds", 12, "how many simulations to run")

const (
	simulated    = 40 * time.Second
	simInstances = 3
	// roomy neither refuses nor refills in a simulation, so its bucket is a count.
	roomy = "100000/365d"
	// These are the limit of the zone "strict", which is a window.
	strictCount, strictWindow = 10, 2 * time.Second
)

// TestSimulation runs a fleet through random outages, freezes, late and lost
// answers, overload and reloads, and checks every promise of the outbox.
func TestSimulation(t *testing.T) {
	t.Parallel()
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) { newSimulation(t, seed).run() })
		})
	}
}

type simulation struct {
	t      *testing.T
	seed   uint64
	server *server
	fleet  []*simInstance
	ends   time.Time

	mu sync.Mutex
	// receipts has a key for each request, and the cost that Redis should end up with.
	receipts map[string]float64
	// metered is what each shared zone should end up with.
	metered map[string]float64
	// finished has the permits of the requests that are over.
	finished map[tb.Key]finish
	sources  map[Source]int
	// oldDoubts has, for each key, when a token in doubt was repaid just before it expired. The server's lock covers it.
	oldDoubts map[tb.Key][]time.Time
}

type finish struct {
	at time.Time
	on *simInstance
}

type simInstance struct {
	*Limiter
	name  string
	zones map[string]*Zone

	mu      sync.Mutex
	network *network
	// admissions are those of the zones "tight" and "strict", on a key that only this instance has.
	admissions map[string][]time.Time
}

func newSimulation(t *testing.T, seed uint64) *simulation {
	s := &simulation{
		t: t, seed: seed, server: newServer(), ends: time.Now().Add(simulated),
		receipts: map[string]float64{}, metered: map[string]float64{}, finished: map[tb.Key]finish{}, sources: map[Source]int{},
		oldDoubts: map[tb.Key][]time.Time{},
	}
	t.Cleanup(s.server.Close)
	if s.losesAnswers() {
		s.server.watch(s.noteOldDoubts)
	}
	for i := range simInstances {
		in := &simInstance{name: fmt.Sprint("instance ", i), network: s.newNetwork(uint64(i)), zones: map[string]*Zone{}, admissions: map[string][]time.Time{}}
		in.Limiter = open(t, in.network)
		for _, p := range []Policy{
			{Name: "receipt", Limit: limit(roomy), MaxConcurrent: 1},
			{Name: "exact", Limit: limit(roomy)},
			{Name: "eventual", Limit: limit(roomy), Eventual: true},
			{Name: "later", Limit: limit(roomy), CountLater: true},
			{Name: "deny", Limit: limit(roomy), Fallback: FallbackDeny},
			{Name: "window", Limit: window(100_000, time.Hour)},
			{Name: "quota", Limit: quota("100000/month"), Fallback: FallbackAllow},
			{Name: "eventual-quota", Limit: quota("100000/month"), Eventual: true},
			{Name: "strict", Limit: window(strictCount, strictWindow)},
			{Name: "polite-window", Limit: window(4, 400*time.Millisecond), Ban: time.Hour},
			{Name: "trial", Limit: limit("2/s"), MaxConcurrent: 1, Ban: time.Second, DryRun: true},
			{Name: "tight", Limit: limit("5/s burst 10")},
			{Name: "polite", Limit: limit("10/s burst 3"), Ban: time.Hour},
			{Name: "polite-permit", Limit: limit("10/s burst 3"), Ban: time.Hour, MaxConcurrent: 1},
		} {
			in.zones[p.Name] = newZone(t, in.Limiter, p)
		}
		s.fleet = append(s.fleet, in)
	}
	return s
}

func (s *simulation) newNetwork(stream uint64) *network {
	n := newNetwork(s.server, s.seed<<16|stream)
	n.bySlot = s.seed%3 == 0
	return n
}

func (in *simInstance) currentNetwork() *network {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.network
}

func (s *simulation) run() {
	var actors sync.WaitGroup
	stream := uint64(0)
	repeat := func(act func(*rand.Rand)) {
		stream++
		random := rand.New(rand.NewPCG(s.seed, stream))
		actors.Go(func() {
			for time.Now().Before(s.ends) {
				act(random)
			}
		})
	}
	for _, in := range s.fleet {
		repeat(func(random *rand.Rand) { s.changeWeather(random, in) })
		repeat(func(random *rand.Rand) { s.politeRequest(random, in.zones["polite-permit"], in.name) })
		repeat(func(random *rand.Rand) { s.politeRequest(random, in.zones["trial"], in.name) })
		repeat(func(random *rand.Rand) { s.politeRequest(random, in.zones["trial"], in.name) })
		for range 4 {
			repeat(func(random *rand.Rand) { s.request(random, in) })
		}
	}
	repeat(func(random *rand.Rand) {
		s.politeRequest(random, s.fleet[random.IntN(simInstances)].zones["polite"], "roaming")
	})
	// These use one instance, two or all, and each meets the drain's rounds at another moment.
	for client := range 6 {
		stagger := sync.OnceFunc(func() { time.Sleep(time.Duration(client) * roundEvery / 6) })
		repeat(func(random *rand.Rand) {
			stagger()
			s.politeRequest(random, s.fleet[random.IntN(1+client%simInstances)].zones["polite-window"], fmt.Sprint("client ", client))
		})
	}
	repeat(func(*rand.Rand) { s.checkPermits() })
	actors.Wait()

	time.Sleep(time.Second)
	s.checkPermits()
	s.checkCharges()
	for _, in := range s.fleet {
		s.checkLimit(in)
		s.checkWindow(in)
		if stats := in.Stats(); stats.Outbox != 0 || stats.Dropped != 0 || in.outbox.draining.Load() != 0 {
			s.t.Errorf("%s is left with %+v", in.name, stats)
		}
	}
	for _, in := range s.fleet {
		for i := range in.gates {
			if open := in.gates[i].open; len(open) > 0 {
				s.t.Errorf("%s is left with gates: %v", in.name, open)
			}
		}
	}
	if s.sources[FromFallback] < 100 || s.sources[FromRedis] < 100 {
		s.t.Errorf("decisions by source: %v", s.sources)
	}
}

func upTo(random *rand.Rand, d time.Duration) time.Duration {
	return time.Duration(random.Int64N(int64(d)))
}

// losesAnswers reports whether some ops' fates will be unknown. With the other seeds, every count must be exact.
func (s *simulation) losesAnswers() bool { return s.seed%2 == 1 }

// changeWeather gives an instance one spell of bad weather, and a fair one after it.
func (s *simulation) changeWeather(random *rand.Rand, in *simInstance) {
	choices := []weather{down, frozen, slowAnswer, overloaded}
	if s.losesAnswers() {
		choices = append(choices, lossy, lossy)
	}
	n := in.currentNetwork()
	n.set(choices[random.IntN(len(choices))])
	time.Sleep(upTo(random, []time.Duration{300 * time.Millisecond, 4 * time.Second}[random.IntN(2)]))
	if !n.Up(tb.ID{}) && n.weather == down && random.IntN(2) == 0 {
		s.reload(in, random) // as an operator would, to mend the address
	}
	n.set(fair)
	calm := upTo(random, 3*time.Second)
	time.Sleep(calm)
	if calm > 2*simTimeout && random.IntN(4) == 0 { // once the old network has reported what it lost
		s.reload(in, random)
	}
}

func (s *simulation) reload(in *simInstance, random *rand.Rand) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.network = s.newNetwork(random.Uint64N(1 << 16))
	testbed.Check(s.t, in.Reconfigure(Options{Store: in.network, Logger: quiet}))
}

// politeRequest is one of a client that uses two thirds of its rate.
func (s *simulation) politeRequest(random *rand.Rand, z *Zone, key string) {
	next := time.Now().Add(150 * time.Millisecond)
	r := z.limiter.NewRequest()
	r.Claim(z, z.ID(key), Terms{})
	if d := r.Decide(s.t.Context())[0]; !d.OK {
		s.t.Errorf("%s, within its limit, is refused in %s: %v by %v", key, d.Zone, d.Reason, d.Source)
	}
	time.Sleep(upTo(random, 20*time.Millisecond))
	r.Finish()
	time.Sleep(time.Until(next))
}

// request is one in several zones, some of which may refuse it.
func (s *simulation) request(random *rand.Rand, in *simInstance) {
	time.Sleep(upTo(random, 200*time.Millisecond))
	receipt, cost := fmt.Sprint(random.Uint64()), float64(1+random.IntN(3))
	r := in.NewRequest()
	claim := func(zone, key string, cost float64) {
		r.Claim(in.zones[zone], in.zones[zone].ID(key), Terms{Cost: cost})
	}
	claim("receipt", receipt, cost)
	charges := map[string]float64{}
	for _, zone := range []string{"exact", "eventual", "later", "deny", "window", "quota", "eventual-quota"} {
		if random.IntN(3) == 0 {
			claim(zone, "shared", cost)
			charges[zone] = cost
		}
	}
	own := []string{"tight", "tight", "strict", ""}[random.IntN(4)]
	if own != "" {
		claim(own, in.name, 1)
	}

	ok, decisions := true, r.Decide(s.t.Context())
	for _, d := range decisions {
		ok = ok && d.OK
	}
	source := decisions[0].Source
	if ok {
		in.mu.Lock()
		in.admissions[own] = append(in.admissions[own], time.Now())
		in.mu.Unlock()
		cost = s.serve(random, in, r, cost, charges)
	} else {
		cost, charges = 0, nil
	}
	r.Finish()

	s.mu.Lock()
	defer s.mu.Unlock()
	s.receipts[receipt] = cost
	for zone, charge := range charges {
		s.metered[zone] += charge
	}
	s.finished[tb.Key{Zone: "receipt", ID: in.zones["receipt"].ID(receipt)}] = finish{time.Now(), in}
	s.sources[source]++
}

// serve lets an admitted request take its time and correct its charges. It returns its true cost.
func (s *simulation) serve(random *rand.Rand, in *simInstance, r Request, cost float64, charges map[string]float64) float64 {
	if random.IntN(50) == 0 {
		time.Sleep(upTo(random, 2*renewEvery))
	}
	if random.IntN(2) == 0 {
		r.Count(never)
		delete(charges, "later")
	}
	if random.IntN(3) > 0 {
		return cost
	}
	cost = float64(random.IntN(6))
	r.SetCost(in.zones["receipt"], cost)
	for _, zone := range []string{"exact", "eventual", "window", "quota", "eventual-quota"} {
		if charges[zone] > 0 {
			r.SetCost(in.zones[zone], cost)
			charges[zone] = cost
		}
	}
	return cost
}

// checkPermits fails if a permit has outlived its request by a second of fair weather.
func (s *simulation) checkPermits() {
	time.Sleep(100 * time.Millisecond)
	s.server.mu.Lock()
	held := maps.Clone(s.server.permits)
	s.server.mu.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	for key := range held {
		over, isOver := s.finished[key]
		if !isOver || time.Since(over.at) < time.Second || over.on.currentNetwork().fairFor() < time.Second {
			continue
		}
		// Asking for one of no permits drops those whose lease has run out, and counts the rest.
		if s.server.run([]tb.Op{{Kind: tb.Acquire, Key: key}})[0].Used > 0 {
			s.t.Errorf("a permit is held %v after its request on %s", time.Since(over.at), over.on.name)
		}
	}
}

// checkCharges compares what the server has with what was admitted.
func (s *simulation) checkCharges() {
	const refill = 0.2 // of a roomy bucket, in a whole simulation
	zones := s.fleet[0].zones
	unknown := func(zone, key string) float64 { return s.server.unknown[tb.Key{Zone: zone, ID: zones[zone].ID(key)}] }
	for receipt, want := range s.receipts {
		// An unknown fate can lose a refund, but no charge: the one instance knows what it admitted.
		used := s.server.state(zones["receipt"], receipt).Used
		if used < want-refill || used > want+min(3, unknown("receipt", receipt))+refill || used > max(want, 3)+refill {
			s.t.Errorf("a request that cost %v was charged %v, with %v unknown", want, used, unknown("receipt", receipt))
		}
	}
	for zone, want := range s.metered {
		used := s.server.state(zones[zone], "shared").Used
		if math.Abs(used-want) > unknown(zone, "shared")+simInstances*refill {
			s.t.Errorf("%s admitted %v and was charged %v, with %v unknown", zone, want, used, unknown(zone, "shared"))
		}
	}
}

// checkLimit fails if, in any span, the instance admitted more on its own key than the limit allows.
func (s *simulation) checkLimit(in *simInstance) {
	const burst, perSecond = 10, 5
	worst, admissions := 0.0, in.admissions["tight"]
	for first, from := range admissions {
		for i, until := range admissions[first:] {
			span := until.Sub(from) + simTimeout // an admission is seen up to a timeout after the store made it
			worst = max(worst, float64(i+1)-burst-perSecond*span.Seconds())
		}
	}
	// Across an outage, the refill is known only to a fraction of a token.
	if worst >= 1 || len(admissions) < perSecond*int(simulated.Seconds())/3 {
		s.t.Errorf("%s admitted %d, and exceeded its limit by %.1f", in.name, len(admissions), worst)
	}
}

// checkWindow fails if, in any span, the instance admitted more on its own key than the window's count.
//
// After lost answers, the server can have a token that is not in the instance's floor: a take
// for a request that was refused, or doubt that is about to expire. Nobody can tell it from a
// later one that was admitted, whose place it frees early. So each such token allows one more
// in a window, until that later one has expired too.
func (s *simulation) checkWindow(in *simInstance) {
	admissions, key := in.admissions["strict"], tb.Key{Zone: "strict", ID: in.zones["strict"].ID(in.name)}
	for _, until := range admissions {
		// An admission is seen up to a timeout after the store made it.
		admitted := countWithin(admissions, strictWindow-simTimeout, until)
		lost, old := countWithin(s.server.lostTakes[key], 2*strictWindow, until), countWithin(s.oldDoubts[key], strictWindow, until)
		if admitted > strictCount+lost+old {
			s.t.Errorf("%s admitted %d in one window, with %d takes lost and %d old doubts", in.name, admitted, lost, old)
		}
	}
	if len(admissions) < strictCount*int(simulated/strictWindow)/3 {
		s.t.Errorf("%s admitted only %d under its window", in.name, len(admissions))
	}
}

// noteOldDoubts notes the doubt in op that would soon expire from the zone "strict".
func (s *simulation) noteOldDoubts(op tb.Op) {
	for _, p := range op.Parts() {
		if p.Doubt > 0 && time.Since(time.UnixMicro(p.Stamp)) > strictWindow-2*simTimeout {
			s.oldDoubts[op.Key] = append(s.oldDoubts[op.Key], time.Now())
		}
	}
}

// countWithin counts the instants in the span that ends at until.
func countWithin(instants []time.Time, span time.Duration, until time.Time) (n int) {
	for _, instant := range instants {
		if age := until.Sub(instant); age >= 0 && age < span {
			n++
		}
	}
	return n
}

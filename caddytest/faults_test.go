package caddytest

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/internal/testbed"
)

var (
	soakFor  = flag.Duration("soak", 0, "repeat the faults in a random order for this long")
	soakSeed = flag.Uint64("seed", 1, "the seed of that order")
)

const (
	rigPassword = "s3cr3t-pw"
	rigTimeout  = 250 * time.Millisecond
	tightBurst  = 20
	meterBurst  = 1_000_000
)

// Zone meter never refuses, so its bucket shows how often requests were charged.
var rigConfig = site(fmt.Sprintf(`
	rate_limit /meter meter 300/d burst %d {
		key {query.k}
		max_concurrent 1000
	}
	rate_limit /tight tight %d/d {
		key {query.k}
	}`, meterBurst, tightBurst))

// A rig is two instances that reach one Redis through a proxy.
type rig struct {
	fleet
	redis        *testbed.Redis
	proxy, spare *testbed.Proxy
	random       *rand.Rand
	rounds       int
}

// A fault happens, and returns once it is over.
type fault struct {
	happen func(t *testing.T, r *rig)
	// cause matches the one log line of the outage. Without one, no request may fall back...
	cause string
	// ...unless the fault is brief, and comes so many times.
	blips     int
	losesData bool
}

// outage lasts until every instance has logged it, and a little longer.
func outage(cause string, begin, end func(*rig)) fault {
	return fault{cause: cause, happen: func(t *testing.T, r *rig) {
		before := []int{len(r.fleet[0].logs(redisDown)), len(r.fleet[1].logs(redisDown))}
		begin(r)
		defer end(r)
		for i, c := range r.fleet {
			eventually(t, "the outage is logged", func() bool { return len(c.logs(redisDown)) > before[i] })
		}
		time.Sleep(r.upTo(600 * time.Millisecond))
	}}
}

func (r *rig) upTo(d time.Duration) time.Duration { return time.Duration(r.random.Int64N(int64(d))) }

func command(text string) func(*rig) { return func(r *rig) { r.redis.Do(text) } }

func replies(fault testbed.ReplyFault) func(*rig) { return func(r *rig) { r.proxy.SetFault(fault) } }

func latency(d time.Duration) func(*rig) { return func(r *rig) { r.proxy.SetLatency(d) } }

func repeatedly(times int, act func(*rig)) func(*testing.T, *rig) {
	return func(_ *testing.T, r *rig) {
		for range times {
			act(r)
			time.Sleep(r.upTo(200 * time.Millisecond))
		}
	}
}

func losingData(f fault) fault {
	f.losesData = true
	return f
}

const brokenConnection = "EOF|reset|broken pipe"

var faults = map[string]fault{
	"killed": losingData(outage(brokenConnection, func(r *rig) { r.redis.Kill() }, func(r *rig) { r.redis.Start() })),
	"restarted": {blips: 1, losesData: true, happen: repeatedly(1, func(r *rig) {
		r.redis.Kill()
		r.redis.Start()
	})},
	"frozen":        outage("timeout", func(r *rig) { r.redis.Freeze() }, func(r *rig) { r.redis.Thaw() }),
	"out of memory": outage("OOM", command("config set maxmemory 1"), command("config set maxmemory 0")),
	"demoted": outage("READONLY", func(r *rig) {
		r.redis.Do("replicaof 127.0.0.1 " + testbed.Port(testbed.FreeAddr(r.fleet[0].t)))
	}, command("replicaof no one")),
	"busy": outage("BUSY", func(r *rig) {
		go r.redis.Client.Eval(r.fleet[0].t.Context(), "while true do end", nil)
	}, func(r *rig) { r.redis.Client.ScriptKill(r.fleet[0].t.Context()) }),
	"scripts flushed":   {happen: repeatedly(5, command("script flush"))},
	"connections reset": {blips: 5, happen: repeatedly(5, func(r *rig) { r.proxy.Reset() })},
	"replies lost":      outage(brokenConnection, replies(testbed.HangUp), replies(testbed.NoFault)),
	"replies withheld":  outage("timeout", replies(testbed.Swallow), replies(testbed.NoFault)),
	"garbage":           outage("parse", replies(testbed.Garble), replies(testbed.NoFault)),
	"wrong replies":     outage("not one that the script gives", replies(testbed.WrongType), replies(testbed.NoFault)),
	"too slow":          outage("timeout", latency(rigTimeout*3/2), latency(0)),
	"cold connections with latency": {happen: func(_ *testing.T, r *rig) {
		r.spare.SetLatency(20 * time.Millisecond)
		defer r.spare.SetLatency(0)
		r.redis.Do("script flush")
		r.moveTo(r.spare)
		time.Sleep(500 * time.Millisecond)
		r.moveTo(r.proxy)
	}},
	"flapping": {blips: 4, happen: repeatedly(4, func(r *rig) {
		r.redis.Freeze()
		time.Sleep(r.upTo(4 * rigTimeout))
		r.redis.Thaw()
	})},
	"reloads": {happen: func(_ *testing.T, r *rig) {
		for i := range 200 {
			switch i % 10 {
			case 3, 6:
				for _, c := range r.fleet {
					c.tryReload(rigConfig + "\n:8080/other {\nrate_limit tight 1/d\n}").expect(400).expectBody("defined twice")
				}
			case 4:
				r.moveTo(r.spare)
			default:
				r.moveTo(r.proxy)
			}
		}
	}},
}

// moveTo reloads every instance, with another address for the same Redis if proxy is another.
func (r *rig) moveTo(proxy *testbed.Proxy) {
	for _, c := range r.fleet {
		c.app.Redis.URL = "redis://:" + rigPassword + "@" + proxy.Addr
		c.reload(rigConfig)
	}
}

func TestFaults(t *testing.T) {
	redis := testbed.StartRedis(t, "requirepass "+rigPassword, "lua-time-limit 20")
	r := &rig{
		redis: redis, proxy: testbed.StartProxy(t, redis.Addr), spare: testbed.StartProxy(t, redis.Addr),
		random: rand.New(rand.NewPCG(*soakSeed, 0)),
	}
	r.fleet = onRedis("redis://:"+rigPassword+"@"+r.proxy.Addr).withTimeout(rigTimeout).startFleet(t, 2, rigConfig)
	r.survive(t, fault{happen: repeatedly(1, func(r *rig) { r.moveTo(r.proxy) })}) // warms every pool and cache
	atRest := r.footprint()

	names := slices.Sorted(maps.Keys(faults))
	for started := time.Now(); ; r.random.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] }) {
		for _, name := range names {
			if !t.Run(name, func(t *testing.T) { r.survive(t, faults[name]) }) {
				return
			}
			r.awaitFootprint(t, name, atRest)
		}
		if time.Since(started) > *soakFor {
			break
		}
	}
	for _, c := range r.fleet {
		if strings.Contains(c.Output(), rigPassword) {
			t.Error("the log has the password")
		}
	}
}

// survive puts the fleet under load, lets the fault happen, and checks every promise.
func (r *rig) survive(t *testing.T, f fault) {
	r.rounds++
	key := func(name string) string { return fmt.Sprint(name, r.rounds) }
	r.each(t)
	fellBack, redisAdmitted := r.decisions(byFallback), r.decisions(`zone="tight"`, admitted, byRedis)
	metered := r.decisions(`zone="meter"`, byRedis)
	logged := []int{len(r.fleet[0].logs(redisDown)), len(r.fleet[1].logs(redisDown))}
	inTurn(tightBurst+2, r.getter("/tight?k="+key("drained"))).expect(t, tally{200: tightBurst, 429: 2})

	decided := r.decisions()
	var answers, sent, drainedAdmitted, freshAdmitted atomic.Int64
	stop := steadyLoad(t, 6, func(client int) {
		path := []string{"/meter?k=" + key("meter"), "/tight?k=" + key("drained"), "/tight?k=" + key("fresh")}[client/2]
		got := r.at(client).get(path)
		answers.Add(1)
		switch {
		case got.status != 200 && (got.status != 429 || client < 2), got.took > rigTimeout+leeway:
			t.Errorf("%s: status %d after %v: %s", path, got.status, got.took, got.body)
		case got.status == 200:
			[]*atomic.Int64{&sent, &drainedAdmitted, &freshAdmitted}[client/2].Add(1)
		}
	})
	time.Sleep(r.upTo(100 * time.Millisecond))
	f.happen(t, r)
	over := time.Now()
	r.awaitRedisUp()
	recovery := time.Since(over)
	more := sent.Load() + 10
	eventually(t, "more requests pass", func() bool { return sent.Load() > more })
	stop()
	r.awaitRedisUp()
	t.Logf("recovered in %v", recovery.Round(10*time.Millisecond))

	if decided = r.decisions() - decided; int64(decided) != answers.Load() {
		t.Errorf("%d requests were decided, and %d answered", decided, answers.Load())
	}
	// Redis admits a burst, and another if it loses its data. In each outage, each
	// instance's fallback can add one for a key that it did not know to be drained.
	lost := map[bool]int{true: tightBurst}[f.losesData]
	if got := r.decisions(`zone="tight"`, admitted, byRedis) - redisAdmitted; got > 2*(tightBurst+lost) ||
		int(drainedAdmitted.Load()) > lost || int(freshAdmitted.Load()) > tightBurst*(1+max(1, f.blips)*len(r.fleet))+lost {
		t.Errorf("admitted: %d by Redis, %d for the drained key, %d for the fresh one", got, drainedAdmitted.Load(), freshAdmitted.Load())
	}
	charged, answered := meterBurst-r.fleet[0].inspect("meter", key("meter")).Remaining, r.decisions(`zone="meter"`, byRedis)-metered
	if charged > int(sent.Load()) || charged < answered && !f.losesData {
		t.Errorf("%d requests, %d of them answered by Redis, were charged %d times", sent.Load(), answered, charged)
	}
	for _, name := range r.redis.Keys("*") {
		if r.redis.Client.PTTL(t.Context(), name).Val() == -1 {
			t.Errorf("%s has no expiry", name)
		}
	}
	r.checkReports(t, f, logged, r.decisions(byFallback)-fellBack)

	fellBack = r.decisions(byFallback)
	if inTurn(2*tightBurst, r.getter("/tight?k="+key("after"))).expect(t, tally{200: tightBurst, 429: tightBurst}); r.decisions(byFallback) != fellBack {
		t.Error("after the fault, the fallback still decides")
	}
}

// each makes the instances report to t.
func (r *rig) each(t *testing.T) {
	for _, c := range r.fleet {
		parent := c.t
		c.t = t
		t.Cleanup(func() { c.t = parent })
	}
}

func (r *rig) checkReports(t *testing.T, f fault, logged []int, fellBack int) {
	if f.blips == 0 && (fellBack > 0) != (f.cause != "") {
		t.Errorf("%d decisions by the fallback", fellBack)
	}
	for i, c := range r.fleet {
		lines := c.logs(redisDown)[logged[i]:]
		if f.cause != "" && (len(lines) != 1 || !regexp.MustCompile(f.cause).MatchString(lines[0].Cause)) || len(lines) > max(1, f.blips) {
			t.Errorf("want a line about %q: %+v", f.cause, lines)
		}
		eventually(t, "each return is logged", func() bool { return len(c.logs(redisBack)) == len(c.logs(redisDown)) })
	}
}

// A footprint is what the fleet holds while it is idle.
type footprint struct{ goroutines, redisConnections, heapMB int }

func (r *rig) footprint() (f footprint) {
	client.CloseIdleConnections()
	for _, c := range r.fleet {
		for range 2 { // a sync.Pool takes two collections to empty
			c.api(http.MethodGet, "/debug/pprof/heap?gc=1", "").expect(200)
		}
		f.heapMB += c.metric("go_memstats_heap_alloc_bytes ") >> 20
		// These are the goroutines of the plugin and of go-redis, and any that serve a request.
		for stack := range strings.SplitSeq(c.api(http.MethodGet, "/debug/pprof/goroutine?debug=2", "").body, "\n\n") {
			if strings.Contains(stack, "redis") && !strings.Contains(stack, "RefusalLog") {
				f.goroutines++
			}
		}
	}
	f.redisConnections = r.proxy.Connections() + r.spare.Connections()
	return f
}

func (r *rig) awaitFootprint(t *testing.T, after string, atRest footprint) {
	now := r.footprint()
	defer func() {
		if t.Failed() {
			t.Logf("at rest %+v, and now %+v", atRest, now)
		}
	}()
	eventually(t, "the footprint is back after: "+after, func() bool {
		if now.goroutines <= atRest.goroutines && now.redisConnections <= atRest.redisConnections && now.heapMB <= atRest.heapMB+6 {
			return true
		}
		now = r.footprint()
		return false
	})
}

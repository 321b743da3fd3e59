package caddytest

import (
	"net/http"
	"net/url"
	"testing"
	"time"
)

func TestPolicies(t *testing.T) {
	t.Parallel()
	stores := startStores(t)
	stores.each(t, "a ban ends on time", banEndsOnTime)
	stores.each(t, "bad values", badValues, "memory", "redis")
	stores.each(t, "a crowd behind undecided requests", crowdedGate, "redis")
}

func banEndsOnTime(t *testing.T, s store) {
	f := s.deploy(t, site("rate_limit api 2/2s {\nban 3s\ncost 2\n}"), nil)
	f[0].get("/").expect(200)
	before := time.Now()
	f[0].get("/").expect(429, "Retry-After: 3", `RateLimit: "api";r=0;t=3`)
	after := time.Now()
	// The bucket is full again after 2 s, and these requests do not extend the ban.
	for {
		sent := time.Now()
		if f.at(1).get("/").status == 200 {
			break
		}
		if sent.Sub(after) > 3*time.Second {
			t.Fatal("refused after the ban's end")
		}
		time.Sleep(50 * time.Millisecond)
	}
	if lasted := time.Since(before); lasted < 3*time.Second {
		t.Errorf("the ban lasted %v", lasted)
	}
}

func badValues(t *testing.T, s store) {
	f := s.deploy(t, site(`
		map {query.plan} {limit} {
			a nonsense
			b -5/s
			c NaN/s
			d 99999999999999999999999/s
			e 0/s
			f " UNLIMITED "
			g "200/d burst 150"
		}
		rate_limit api 100/d {
			override {limit}
			cost {query.n}
		}`), nil)
	left := 100
	for _, plan := range []string{"a", "b", "c", "d", "e", "none"} {
		left--
		f[0].get("/?plan="+plan).expect(200).expectRemaining("api", left)
	}
	for _, cost := range []string{"lots", "-3", "NaN", "Inf", "-Inf", "0", "0.5", "", "1,5", "\x00"} {
		left--
		f[0].get("/?n="+url.QueryEscape(cost)).expect(200).expectRemaining("api", left)
	}
	for _, cost := range []string{"101", "1e300", "1e999", "1&n=101"} {
		f.at(1).get("/?n="+cost).expect(429, "Retry-After:")
	}
	f[0].get("/?plan=f&n=1e9").expect(200, "RateLimit:")
	f[0].get("/?n=2&n=4").expect(200).expectRemaining("api", left-4)
	f.at(1).get("/?plan=g").expect(200, `RateLimit-Policy: "api";q=200;w=86400`).expectRemaining("api", left-5+50)
	f[0].awaitLogs("override is not a limit", 1)
	f[0].awaitLogs("cost is not a number", 1)
}

func crowdedGate(t *testing.T, s store) {
	backend := newReporter()
	s.size = 1
	c := s.deploy(t, `:8080 {
		rate_limit {
			zone login {
				key {client_ip}
				rate 1/h
				count_status 4xx
				ban 1h
			}
			zone all {
				key all
				rate 10/d
			}
		}
		reverse_proxy localhost:9000
	}`, backend.ServeHTTP)[0]
	done, _ := backend.occupy(c, "/slow")
	if r := c.get("/").expect(http.StatusTooManyRequests, "Retry-After: 1"); r.took < 10*time.Second {
		t.Errorf("refused after %v", r.took)
	}
	backend.finish <- struct{}{}
	(<-done).expect(200)
	c.get("/").expect(200).expectRemaining("all", 8) // no ban, and no charge for the refusal
}

package limiter

import (
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// A Fallback says who decides when Redis does not.
type Fallback string

// The fallbacks. The first two fail open.
const (
	FallbackLocal Fallback = "local"
	FallbackAllow Fallback = "allow"
	FallbackDeny  Fallback = "deny"
)

// A Policy is a zone's rules. It does not change once in use.
type Policy struct {
	Zone string
	// Limit is zero in a zone that only caps concurrency.
	Limit    tokenbucket.Limit
	Fallback Fallback
	Status   int

	Ban           time.Duration
	Delay         time.Duration
	MaxConcurrent int
	// CountStatus holds status codes, and classes as one digit.
	CountStatus []int
	// CostHeader is in canonical form.
	CostHeader string
	DryRun     bool
	Eventual   bool
}

func (p *Policy) counts(status int) bool {
	for _, counted := range p.CountStatus {
		if counted == status || counted == status/100 {
			return true
		}
	}
	return false
}

// A Source says who made a decision.
type Source uint8

// The sources.
const (
	FromMemory   Source = iota // the embedded store, or an eventual zone
	FromRedis                  // the script
	FromCache                  // a remembered refusal
	FromFallback               // Redis did not answer

	SourceCount = iota
)

func (s Source) String() string { return [...]string{"memory", "redis", "cache", "fallback"}[s] }

// An Outcome is one zone's decision on a request. Where the request has several
// buckets in the zone, it is that of the tightest.
type Outcome struct {
	Policy *Policy
	ID     tokenbucket.ID
	Source Source
	// Verdict is Unanswered only under fallback deny.
	Verdict tokenbucket.Verdict
	// Wait is the time until a refused request may retry, or that an admitted one was delayed.
	Wait time.Duration

	// Limit is zero if there is no bucket to tell the client about.
	Limit tokenbucket.Limit
	Used  float64
}

// Turned reports whether the zone turned the request down, or in a dry run, would have.
func (o *Outcome) Turned() bool { return turnsDown(o.Verdict) }

// turnsDown counts Unanswered too, which after the fallback means deny.
func turnsDown(v tokenbucket.Verdict) bool { return v.Refused() || v == tokenbucket.Unanswered }

// Refuses reports whether the zone keeps the request from being served.
func (o *Outcome) Refuses() bool { return o.Turned() && !o.Policy.DryRun }

// Metered reports whether Limit and Used mean anything.
func (o *Outcome) Metered() bool { return o.Limit != tokenbucket.Limit{} }

// Remaining returns the whole tokens that the client may still spend.
func (o *Outcome) Remaining() int64 {
	if o.Verdict == tokenbucket.Banned {
		return 0
	}
	return o.Limit.Remaining(o.Used)
}

// Outweighs reports whether o, rather than other, is what the client should be
// told: a refusal beats a deny, which beats an admission, and then the longer wait.
func (o *Outcome) Outweighs(other *Outcome) bool {
	if o.Verdict.Refused() != other.Verdict.Refused() {
		return o.Verdict.Refused()
	}
	if o.Turned() != other.Turned() {
		return o.Turned()
	}
	return o.Wait > other.Wait
}

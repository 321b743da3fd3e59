package zone

import (
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddy-redis-ratelimit/ratelimit/internal/limiter"
	"github.com/caddy-redis-ratelimit/ratelimit/internal/reply"
)

// visitName finds a visit in its request's replacer, which survives into error
// routes. The brace keeps configs from naming it. A request variable would be
// unsafe: a dial that forward_auth left behind can be reading those.
const visitName = "http.rate_limit.visit}"

// A Visit is what one request has met, over all its directives. It feeds the
// http.rate_limit placeholders.
type Visit struct {
	zones []*Zone
	room  [4]*Zone

	exceeded   string
	retryAfter int64
	remaining  int64
	metered    metering
	// costs holds the cost headers that were taken out of the response.
	costs map[string]string
}

// metering ranks where Visit.remaining comes from.
type metering uint8

const (
	unmetered metering = iota
	byDryRun
	byEnforced
)

// VisitOf returns r's visit, starting it if need be.
func VisitOf(r *http.Request) *Visit {
	repl := r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
	if known, ok := repl.Get(visitName); ok {
		return known.(*Visit)
	}
	v := new(Visit)
	v.zones = v.room[:0]
	repl.Map(v.placeholder)
	return v
}

// Enter reports whether z is new to the request, which can come by again
// through another directive, an invoke or an error route.
func (v *Visit) Enter(z *Zone) bool {
	if slices.Contains(v.zones, z) {
		return false
	}
	v.zones = append(v.zones, z)
	return true
}

func (v *Visit) zoneOf(p *limiter.Policy) *Zone {
	return v.zones[slices.IndexFunc(v.zones, func(z *Zone) bool { return &z.Policy == p })]
}

// Conclude sets the placeholders, and returns the refusal if there is one.
func (v *Visit) Conclude(outcomes []limiter.Outcome, style *reply.Style) (refusal reply.Refusal, refused bool) {
	for i := range outcomes {
		if o := &outcomes[i]; o.Metered() {
			by := byEnforced
			if o.Policy.DryRun {
				by = byDryRun
			}
			if by > v.metered || by == v.metered && o.Remaining() < v.remaining {
				v.metered, v.remaining = by, o.Remaining()
			}
		}
	}
	if refusal, refused = style.RefusalOf(outcomes, (*limiter.Outcome).Refuses); refused {
		v.exceeded, v.retryAfter = refusal.Zone, refusal.RetryAfter
	} else if trial, turned := style.RefusalOf(outcomes, (*limiter.Outcome).Turned); turned && v.exceeded == "" {
		v.exceeded, v.retryAfter = trial.Zone, trial.RetryAfter
	}
	return refusal, refused
}

// placeholder is a caddy.ReplacerFunc. A value that does not apply is known, and empty.
func (v *Visit) placeholder(name string) (any, bool) {
	var number int64
	var applies bool
	switch name {
	case visitName:
		return v, true
	case "http.rate_limit.exceeded.name":
		return v.exceeded, true
	case "http.rate_limit.retry_after":
		number, applies = v.retryAfter, v.retryAfter > 0
	case "http.rate_limit.remaining":
		number, applies = v.remaining, v.metered != unmetered
	default:
		return nil, false
	}
	if !applies {
		return "", true
	}
	return number, true
}

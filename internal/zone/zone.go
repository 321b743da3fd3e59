// Package zone joins a zone's rules to HTTP: what a request claims, what its
// response costs, and what is recorded of the decision.
package zone

import (
	"math"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/caddy-redis-ratelimit/ratelimit/internal/keys"
	"github.com/caddy-redis-ratelimit/ratelimit/internal/limiter"
	"github.com/caddy-redis-ratelimit/ratelimit/internal/telemetry"
	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// maxOverrides bounds the parsed overrides that a zone keeps.
const maxOverrides = 4096

// A Zone is shared by all the directives of one config that name it.
type Zone struct {
	limiter.Policy
	Key *keys.Template
	// Override and CostFrom may be nil.
	Override *keys.Placeholder
	CostFrom *keys.Placeholder
	// Cost is what a request takes without CostFrom. It is zero if there is no rate.
	Cost float64

	Stats *telemetry.ZoneStats
	// InMetrics is set unless every directive with the zone has disable_metrics.
	InMetrics bool

	complaints    *zap.Logger
	overrides     sync.Map // text to tokenbucket.Limit
	overrideCount atomic.Int32
}

// SetLogger says where bad values go: one line a minute for each option.
func (z *Zone) SetLogger(logger *zap.Logger) {
	z.complaints = logger.With(zap.String("zone", z.Zone))
	if z.Override != nil || z.CostFrom != nil || z.CostHeader != "" { // a sampler's counters are large
		z.complaints = z.complaints.WithOptions(zap.WrapCore(func(core zapcore.Core) zapcore.Core {
			return zapcore.NewSamplerWithOptions(core, time.Minute, 1, 0)
		}))
	}
}

// Claim adds r's buckets in this zone to request. It fails, and claims nothing,
// only if r would have more than keys.MaxBuckets.
func (z *Zone) Claim(r *http.Request, request *limiter.Request) error {
	var room [keys.MaxBuckets]tokenbucket.ID
	ids, err := z.Key.AppendIDs(room[:0], r)
	if err != nil {
		return err
	}
	limit, limited := z.limitFor(r)
	cost := 0.0
	if limited {
		cost = z.costOf(r)
	}
	for _, id := range ids {
		request.Claim(&z.Policy, id, limit, cost)
	}
	return nil
}

// limitFor returns false for a request whose override is "unlimited".
func (z *Zone) limitFor(r *http.Request) (tokenbucket.Limit, bool) {
	if z.Override == nil {
		return z.Limit, true
	}
	var room [1]string
	text := strings.TrimSpace(strings.Join(z.Override.Values(r, room[:0]), ", "))
	if text == "" || strings.EqualFold(text, "unlimited") {
		return z.Limit, text == ""
	}
	if known, ok := z.overrides.Load(text); ok {
		return known.(tokenbucket.Limit), true
	}
	limit, err := tokenbucket.ParseLimit(text)
	if err != nil {
		// The value is left out: a wrong placeholder here could hold an API key.
		z.complaints.Warn("override is not a limit, so the zone's own applies",
			zap.String("placeholder", "{"+z.Override.Name+"}"),
			zap.String("fix", `give a rate such as "1000/m" or "1000/m burst 200", or "unlimited"`))
		return z.Limit, true
	}
	if z.overrideCount.Add(1)%maxOverrides == 0 {
		z.overrides.Clear()
	}
	z.overrides.Store(strings.Clone(text), limit)
	return limit, true
}

// costOf takes the highest of a repeated value, since the backend may read any.
func (z *Zone) costOf(r *http.Request) float64 {
	if z.CostFrom == nil {
		return z.Cost
	}
	cost := 1.0
	var room [1]string
	for _, text := range z.CostFrom.Values(r, room[:0]) {
		if n, ok := parseCost(text); ok {
			cost = max(cost, n)
		} else if text != "" {
			z.complaints.Warn("cost is not a number of tokens, so the request costs 1",
				zap.String("placeholder", "{"+z.CostFrom.Name+"}"))
		}
	}
	return cost
}

// parseCost takes a number too large for a float64 for the largest: it must not come cheap.
func parseCost(text string) (float64, bool) {
	n, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
	overflowed := err != nil && math.IsInf(n, 1)
	return min(n, math.MaxFloat64), overflowed || err == nil && n >= 0 && !math.IsInf(n, 1)
}

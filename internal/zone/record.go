package zone

import (
	"net"
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddy-redis-ratelimit/ratelimit/internal/limiter"
	"github.com/caddy-redis-ratelimit/ratelimit/internal/telemetry"
	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// A Recorder passes one directive's decisions to telemetry.
type Recorder struct {
	Log *telemetry.RefusalLog
	// RevealKeys is log_key.
	RevealKeys bool
}

// Record counts a request in the zones that turned it down, and if it is served,
// in the others too.
func (rec *Recorder) Record(r *http.Request, visit *Visit, outcomes []limiter.Outcome) {
	refused := slices.ContainsFunc(outcomes, func(o limiter.Outcome) bool { return o.Refuses() })
	for i := range outcomes {
		o := &outcomes[i]
		z := visit.zoneOf(o.Policy)
		switch {
		case o.Refuses():
			z.Stats.Count(telemetry.Refused, o.Source)
		case o.Turned():
			z.Stats.Count(telemetry.WouldRefuse, o.Source)
		case refused:
		case o.Wait > 0 && !z.DryRun:
			z.Stats.Count(telemetry.Delayed, o.Source)
		default:
			z.Stats.Count(telemetry.Admitted, o.Source)
		}
		// A 503 from fallback deny is not the client's doing.
		if o.Verdict.Refused() {
			rec.recordKey(r, z, o)
		}
	}
}

func (rec *Recorder) recordKey(r *http.Request, z *Zone, o *limiter.Outcome) {
	z.Stats.Top.Add(o.ID, func() string { return z.Key.Describe(r, o.ID, rec.RevealKeys) })

	bucket := tokenbucket.Key{Zone: z.Zone, ID: o.ID}
	rec.Log.Add(bucket, func() telemetry.Refusal {
		line := telemetry.Refusal{Bucket: bucket, Reason: o.Verdict.String(), DryRun: z.DryRun}
		if o.Wait != tokenbucket.Never {
			line.Wait = o.Wait
		}
		line.RemoteIP, _, _ = net.SplitHostPort(r.RemoteAddr)
		line.ClientIP, _ = caddyhttp.GetVar(r.Context(), caddyhttp.ClientIPVarKey).(string)
		if rec.RevealKeys {
			line.Key = z.Key.Describe(r, o.ID, true)
		}
		return line
	})
}

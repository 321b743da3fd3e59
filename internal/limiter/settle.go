package limiter

import "github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"

// WatchesResponse reports whether an admitted request's cost depends on its response.
func (r *Request) WatchesResponse() bool {
	for i := range r.claims {
		if p := r.claims[i].policy; len(p.CountStatus) > 0 || p.CostHeader != "" {
			return true
		}
	}
	return false
}

// Responded charges the count_status zones that count this status, or all of
// them if the client hung up first. Call it once.
func (r *Request) Responded(status int, hungUp bool) {
	var inRedis []tokenbucket.Op
	var leaving []func()
	for i := range r.claims {
		c := &r.claims[i]
		if r.ops[i].Kind != tokenbucket.Check || !hungUp && !c.policy.counts(status) {
			continue
		}
		before := len(inRedis)
		if inRedis = r.charge(i, r.ops[i].Cost, inRedis); len(inRedis) > before && c.gate != nil {
			// The next in line must not go until Redis has the charge.
			gates, gate, cost := &r.limiter.local.gates, c.gate, r.ops[i].Cost
			leaving, c.gate = append(leaving, func() { gates.leave(gate, cost) }), nil
		}
	}
	r.leaveGates()
	r.tellRedis(inRedis, func() {
		for _, leave := range leaving {
			leave()
		}
	})
}

// Costs settles the cost_header zones. It calls trueCost once for each, and may
// be called again, with a trailer, to correct the cost from a header.
func (r *Request) Costs(trueCost func(*Policy) (float64, bool)) {
	var inRedis []tokenbucket.Op
	var cost float64
	var known bool
	for i := range r.claims {
		p := r.claims[i].policy
		if p.CostHeader == "" {
			continue
		}
		if i == 0 || p != r.claims[i-1].policy {
			cost, known = trueCost(p)
		}
		if known && r.ops[i].Kind == tokenbucket.Take {
			inRedis = r.charge(i, cost, inRedis)
		}
	}
	r.tellRedis(inRedis, nil)
}

// charge brings the total taken for claim i to cost: at once if its bucket is
// here, or else by appending an op to inRedis.
func (r *Request) charge(i int, cost float64, inRedis []tokenbucket.Op) []tokenbucket.Op {
	c, add := &r.claims[i], r.ops[i]
	unlimited := add.Cost == 0
	if unlimited || cost == c.charged || r.results[i].Verdict != tokenbucket.Granted {
		return inRedis
	}
	add.Kind, add.Cost, add.Pending = tokenbucket.Add, cost-c.charged, 0
	c.charged = cost
	// After a fallback, Redis should hear of a further cost if it is back, but it
	// has nothing to refund.
	if c.source == FromRedis || c.source == FromFallback && add.Cost > 0 {
		return append(inRedis, add)
	}
	r.applyHere(i, add)
	return inRedis
}

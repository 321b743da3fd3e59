package zone

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// Settings returns the zone's options as a Caddyfile would have them, with the
// defaults filled in. Two zones behave alike if these are equal.
func (z *Zone) Settings() map[string]string {
	ipv4Bits, ipv6Bits := z.Key.Prefixes()
	settings := map[string]string{
		"key":         z.Key.String(),
		"ipv4_prefix": strconv.Itoa(ipv4Bits),
		"ipv6_prefix": strconv.Itoa(ipv6Bits),
		"fallback":    string(z.Fallback),
		"status":      strconv.Itoa(z.Status),
	}
	set := func(option string, applies bool, value string) {
		if applies {
			settings[option] = value
		}
	}
	set("rate", z.Limit != tokenbucket.Limit{}, z.Limit.String())
	set("cost", z.Cost > 1, strconv.FormatFloat(z.Cost, 'f', -1, 64))
	set("cost_header", z.CostHeader != "", z.CostHeader)
	set("ban", z.Ban > 0, tokenbucket.FormatDuration(z.Ban))
	set("delay", z.Delay > 0, tokenbucket.FormatDuration(z.Delay))
	set("max_concurrent", z.MaxConcurrent > 0, strconv.Itoa(z.MaxConcurrent))
	set("dry_run", z.DryRun, "on")
	set("eventual", z.Eventual, "on")
	if z.CostFrom != nil {
		settings["cost"] = "{" + z.CostFrom.Name + "}"
	}
	if z.Override != nil {
		settings["override"] = "{" + z.Override.Name + "}"
	}
	var statuses []string
	for _, status := range z.CountStatus {
		statuses = append(statuses, (fmt.Sprint(status) + "xx")[:3])
	}
	set("count_status", len(statuses) > 0, strings.Join(statuses, " "))
	return settings
}

// Package routes checks, as a config loads, that no zone reads a value which
// only a later handler establishes. Until then the value is empty, or worse,
// whatever the client sent.
package routes

import (
	"fmt"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/rewrite"

	"github.com/caddy-redis-ratelimit/ratelimit/internal/keys"
)

// A Read is a zone's use of a placeholder.
type Read struct {
	Zone        string
	Option      string
	Placeholder string
	// Match is the zone's own matchers.
	Match caddyhttp.RawMatcherSets
	// Trusted says that the client must not be able to write the value.
	Trusted bool
}

// Check goes through the server's routes, whether Caddy has loaded them yet or
// not. It fails where a zone surely reads too early, and warns where that depends
// on matchers. readsOf returns what a handler's zones read, if it has any.
func Check(server *caddyhttp.Server, readsOf func(caddyhttp.MiddlewareHandler) []Read) (warnings []string, err error) {
	lists := []caddyhttp.RouteList{server.Routes}
	if server.Errors != nil {
		lists = append(lists, server.Errors.Routes)
	}
	for _, routes := range lists {
		steps := flatten(server, routes)
		for at, s := range steps {
			for _, read := range readsOf(s.handler) {
				way := append(slices.Clip(s.way), &branch{condition: conditionOf(read.Match)})
				t := tracer{server: server, steps: steps, read: read, way: way}
				if err := t.trace(read.Placeholder, at, read.Trusted, nil); err != nil {
					return nil, err
				}
				warnings = append(warnings, t.warnings...)
			}
		}
	}
	slices.Sort(warnings)
	return slices.Compact(warnings), nil
}

// A tracer follows one read back through the handlers that feed it.
type tracer struct {
	server   *caddyhttp.Server
	steps    []step
	read     Read
	way      []*branch
	warnings []string
}

// trace checks a placeholder that is evaluated at the given step. through holds
// the placeholders that led to it.
func (t *tracer) trace(name string, at int, trusted bool, through []string) error {
	if slices.Contains(through, name) {
		return nil
	}
	var set, scrubbed, late likelihood
	var lateDirective string
	for i := range t.steps {
		e := t.steps[i].effectOn(name)
		if e == nil || i == at {
			continue
		}
		switch chance := meets(t.way, t.steps[i].way, i < at, t.rewritesBefore(max(i, at))); {
		case chance == never:
		case i > at:
			if e.establishes && chance > late {
				late, lateDirective = chance, e.directive
			}
		default:
			if scrubbed = max(scrubbed, chance); e.sets {
				set = max(set, chance)
			}
			if err := t.traceInputs(e, i, at, trusted, append(slices.Clip(through), name)); err != nil {
				return err
			}
		}
	}

	subject := fmt.Sprintf("zone %q: %s reads {%s}", t.read.Zone, t.read.Option, name)
	if len(through) > 0 {
		subject += fmt.Sprintf(", by way of {%s}", through[0])
	}
	switch forgeable := trusted && clientWrites(name); {
	case late == surely && set == never:
		return fmt.Errorf("%s, which %s sets only later: %s", subject, lateDirective, reorder(lateDirective, len(through) > 0))
	case forgeable && scrubbed == never:
		return fmt.Errorf("%s, which the client writes, so any client could choose its own limit: "+
			"look the limit up with map, or have forward_auth set the header before rate_limit, in a route block", subject)
	case forgeable && scrubbed == maybe:
		t.warn(subject + ", which the client writes wherever the matchers of the handler that sets it do not match: give both the same matcher")
	case late != never && set != surely:
		t.warn(subject + ", which for some requests " + lateDirective + " sets only later: " + reorder(lateDirective, len(through) > 0))
	case set == never && t.dropsHeader(name):
		t.warn(subject + ", but Caddy drops request headers with _ or . in their names: use hyphens, or allow the header in the servers global option")
	}
	return nil
}

func (t *tracer) rewritesBefore(end int) bool {
	return slices.ContainsFunc(t.steps[:end], func(s step) bool {
		_, rewrites := s.handler.(*rewrite.Rewrite)
		return rewrites && meets(t.way, s.way, true, true) != never
	})
}

func (t *tracer) traceInputs(e *effect, setAt, readAt int, trusted bool, through []string) error {
	if !e.lazy {
		readAt = setAt
	}
	for i, input := range slices.Concat(e.copies, e.selectors) {
		if err := t.trace(input, readAt, trusted && i < len(e.copies), through); err != nil {
			return err
		}
	}
	return nil
}

func (t *tracer) warn(warning string) { t.warnings = append(t.warnings, warning) }

func reorder(directive string, indirect bool) string {
	if indirect {
		return "put " + directive + " first, then what reads its value, then rate_limit, in a route block"
	}
	return fmt.Sprintf("put %s and then rate_limit in a route block, or use the global option `order rate_limit after %[1]s` if they are in the same block", directive)
}

func clientWrites(name string) bool {
	return strings.HasPrefix(name, keys.HeaderPrefix) || strings.HasPrefix(name, keys.QueryPrefix) || strings.HasPrefix(name, keys.CookiePrefix)
}

func (t *tracer) dropsHeader(name string) bool {
	field, isHeader := strings.CutPrefix(name, keys.HeaderPrefix)
	return isHeader && (strings.Contains(field, "_") && len(t.server.ExpectedUnderscoreHeaders) == 0 ||
		strings.Contains(field, ".") && len(t.server.ExpectedDotHeaders) == 0)
}

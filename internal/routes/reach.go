package routes

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// A likelihood says whether a request that reaches a zone also meets some handler.
type likelihood uint8

const (
	never likelihood = iota
	maybe
	surely
)

// A condition is what can be known of a route's matchers without a request.
type condition struct {
	// text is the matchers as JSON, and empty if every request matches.
	text string
	// paths holds patterns of which a matching request has one, if there are such.
	paths []string
	// onlyPaths says that having one is enough.
	onlyPaths bool
}

func conditionOf(sets caddyhttp.RawMatcherSets) (c condition) {
	if len(sets) == 0 {
		return c
	}
	text, _ := json.Marshal(sets) // it came from JSON
	c.text = string(text)
	if len(sets) == 1 && json.Unmarshal(sets[0]["path"], &c.paths) == nil {
		c.onlyPaths = len(sets[0]) == 1
	}
	return c
}

// implies reports whether a request that matches c surely matches other.
func (c condition) implies(other condition) bool {
	if other.text == "" || other.text == c.text {
		return true
	}
	return other.onlyPaths && len(c.paths) > 0 && all(c.paths, func(inner string) bool {
		return slices.ContainsFunc(other.paths, func(outer string) bool {
			prefix, open := strings.CutSuffix(outer, "*")
			return inner == outer || open && strings.HasPrefix(inner, prefix)
		})
	})
}

// excludes reports whether a request that matches c surely does not match other.
func (c condition) excludes(other condition) bool {
	return len(c.paths) > 0 && len(other.paths) > 0 && all(c.paths, func(a string) bool {
		return all(other.paths, func(b string) bool {
			a, _, _ := strings.Cut(strings.ToLower(a), "*")
			b, _, _ = strings.Cut(strings.ToLower(b), "*")
			return !strings.HasPrefix(a, b) && !strings.HasPrefix(b, a)
		})
	})
}

func all[T any](items []T, holds func(T) bool) bool {
	return !slices.ContainsFunc(items, func(item T) bool { return !holds(item) })
}

// meets says whether a request on the zone's way also meets a handler on the
// other way, which comes earlier or later. After a rewrite, two paths that
// exclude each other can both match.
func meets(zone, other []*branch, earlier, rewritten bool) likelihood {
	first, second := zone, other
	if earlier {
		first, second = other, zone
	}
	for _, b := range first {
		if slices.Contains(second, b) {
			continue
		}
		if b.terminal || b.group != "" && slices.ContainsFunc(second, func(s *branch) bool { return s.group == b.group }) {
			return never
		}
	}
	known := func(test func(condition, condition) bool, b *branch) bool {
		return slices.ContainsFunc(zone, func(z *branch) bool { return test(z.condition, b.condition) })
	}
	if !rewritten && slices.ContainsFunc(other, func(b *branch) bool { return known(condition.excludes, b) }) {
		return never
	}
	for _, b := range other {
		unrivalled := all(b.rivals, func(rival *branch) bool { return known(condition.excludes, rival) })
		if !slices.Contains(zone, b) && (!unrivalled || !known(condition.implies, b)) {
			return maybe
		}
	}
	return surely
}

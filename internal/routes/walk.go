package routes

import (
	"encoding/json"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// A step is a handler, with the routes that a request enters to reach it.
type step struct {
	handler caddyhttp.MiddlewareHandler
	way     []*branch
	// inResponse is set inside a proxy's handle_response, which is what forward_auth is.
	inResponse bool
}

// A branch is one route.
type branch struct {
	condition
	group    string
	terminal bool
	// rivals come earlier in the group, and take the requests that they match.
	rivals []*branch
}

// A walker lists a server's handlers in the order in which a request meets them.
type walker struct {
	server  *caddyhttp.Server
	steps   []step
	groups  map[string][]*branch
	invoked []string
}

func flatten(server *caddyhttp.Server, routes caddyhttp.RouteList) []step {
	w := walker{server: server, groups: map[string][]*branch{}}
	w.routes(routes, step{})
	return w.steps
}

func (w *walker) routes(routes caddyhttp.RouteList, outer step) {
	for i := range routes {
		route := &routes[i]
		b := &branch{condition: conditionOf(rawMatchers(route)), group: route.Group, terminal: route.Terminal}
		if b.group != "" {
			b.rivals = w.groups[b.group]
			w.groups[b.group] = append(slices.Clip(b.rivals), b)
		}
		for _, handler := range handlersOf(route) {
			w.handler(step{handler, append(slices.Clip(outer.way), b), outer.inResponse})
		}
	}
}

func (w *walker) handler(s step) {
	w.steps = append(w.steps, s)
	switch h := s.handler.(type) {
	case *caddyhttp.Subroute:
		w.routes(h.Routes, s)
	case *caddyhttp.Invoke:
		if named := w.server.NamedRoutes[h.Name]; named != nil && !slices.Contains(w.invoked, h.Name) {
			w.invoked = append(w.invoked, h.Name)
			w.routes(caddyhttp.RouteList{*named}, s)
			w.invoked = w.invoked[:len(w.invoked)-1]
		}
	case *reverseproxy.Handler:
		s.inResponse = true
		for _, response := range h.HandleResponse {
			w.routes(response.Routes, s)
		}
	}
}

// handlersOf decodes the handlers that Caddy has yet to load, without
// provisioning them. What does not decode is Caddy's to report.
func handlersOf(route *caddyhttp.Route) []caddyhttp.MiddlewareHandler {
	handlers := slices.Clone(route.Handlers)
	for _, raw := range route.HandlersRaw {
		var fields map[string]json.RawMessage
		var name string
		if json.Unmarshal(raw, &fields) != nil || json.Unmarshal(fields["handler"], &name) != nil {
			continue
		}
		module, err := caddy.GetModule("http.handlers." + name)
		if err != nil {
			continue
		}
		if handler, ok := module.New().(caddyhttp.MiddlewareHandler); ok && json.Unmarshal(raw, handler) == nil {
			handlers = append(handlers, handler)
		}
	}
	return handlers
}

// rawMatchers gives loaded matchers the form of those that are not.
func rawMatchers(route *caddyhttp.Route) caddyhttp.RawMatcherSets {
	sets := slices.Clone(route.MatcherSetsRaw)
	for _, loaded := range route.MatcherSets {
		set := caddy.ModuleMap{}
		for _, matcher := range loaded {
			set[caddy.GetModuleName(matcher)], _ = json.Marshal(matcher) // nil only compares unequal
		}
		sets = append(sets, set)
	}
	return sets
}

package keys

import (
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// IDOf returns the ID of the bucket for values that a person gives, one to a placeholder.
func (t *Template) IDOf(texts []string) (tokenbucket.ID, error) {
	if len(t.placeholders) == 0 && slices.Equal(texts, t.texts) {
		texts = nil
	}
	if len(texts) != len(t.placeholders) {
		return tokenbucket.ID{}, fmt.Errorf("the key %s takes %d value(s), one for each placeholder, and got %d", t, len(t.placeholders), len(texts))
	}
	values := make([]value, len(texts))
	for i, p := range t.placeholders {
		text := p.normalize(texts[i])
		if text == "" {
			return tokenbucket.ID{}, fmt.Errorf("the value for {%s} is empty: a client without one has a bucket by its address, so give that bucket's id", p.Name)
		}
		// A network, as Describe shows it.
		if network, err := netip.ParsePrefix(text); err == nil {
			if v := t.valueOf(p, network.Addr().String()); v.network == network.Masked() {
				values[i] = v
				continue
			}
			if p.isClientAddress {
				return tokenbucket.ID{}, fmt.Errorf("%s is not one bucket: this zone groups addresses by /%d and /%d", network, t.ipv4Bits, t.ipv6Bits)
			}
		}
		if values[i] = t.valueOf(p, text); p.isClientAddress && values[i].tag != tagAddress {
			return tokenbucket.ID{}, fmt.Errorf("the value for {%s} must be an IP address", p.Name)
		}
	}
	return t.digest(values), nil
}

// Describe returns the key of r's bucket id for a person to read, in a bounded
// length. It shows addresses, and other values only if reveal is set.
func (t *Template) Describe(r *http.Request, id tokenbucket.ID, reveal bool) string {
	rows, count, _ := t.resolve(r, nil)
	for row := range count {
		if values := t.row(rows, row); t.digest(values) == id {
			return t.fill(func(i int) string { return values[i].describe(reveal) })
		}
	}
	return ""
}

func (v *value) describe(reveal bool) string {
	const maxShown = 128
	address := v.network.String()
	if v.network.IsSingleIP() {
		address = v.network.Addr().String()
	} else if !v.network.IsValid() {
		address = "no address"
	}
	switch {
	case v.tag == tagAddress:
		return address
	case v.tag == tagStandIn:
		return "(missing, from " + address + ")"
	case !reveal:
		return "(hidden)"
	case len(v.text) > maxShown:
		return strings.ToValidUTF8(v.text[:maxShown], string(utf8.RuneError)) + "..."
	default:
		return v.text
	}
}

func (t *Template) String() string {
	return t.fill(func(i int) string { return "{" + t.placeholders[i].Name + "}" })
}

func (t *Template) fill(part func(i int) string) string {
	var b strings.Builder
	for i, text := range t.texts {
		b.WriteString(text)
		if i < len(t.placeholders) {
			b.WriteString(part(i))
		}
	}
	return b.String()
}

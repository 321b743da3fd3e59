package limiter

// A line is a queue of accounts, linked through their own fields. The zero line is empty.
type line struct{ first, last *account }

// push moves a to the end of l, from whichever line it is in.
func (l *line) push(a *account) {
	a.leaveLine()
	a.line, a.prev = l, l.last
	if l.last == nil {
		l.first = a
	} else {
		l.last.next = a
	}
	l.last = a
}

// leaveLine takes a out of its line, if it is in one.
func (a *account) leaveLine() {
	if a.line == nil {
		return
	}
	if a.prev == nil {
		a.line.first = a.next
	} else {
		a.prev.next = a.next
	}
	if a.next == nil {
		a.line.last = a.prev
	} else {
		a.next.prev = a.prev
	}
	a.line, a.prev, a.next = nil, nil, nil
}

package tokenbucket

import "math/bits"

// A fingerprint stands for a Key in 96 bits.
type fingerprint struct {
	hash  uint64 // of the whole key, seeded so that no client can aim at a cell; never 0
	check uint32 // the start of the ID
}

// An entry is 48 bytes with no pointer in them, so the garbage collector skips the table.
type entry struct {
	hash    uint64 // 0 in a free cell
	check   uint32
	origin  origin
	bucket  Bucket
	expires int64
}

// A table is a hash table with linear probing. A Go map would need over 100
// bytes a bucket, never shrinks, and cannot be sampled for eviction.
type table struct {
	cells []entry
	count int
}

const minCells = 8

// cellsFor leaves a table 64% full. It grows at 80%, so a bucket costs 60 to 75 bytes.
func cellsFor(count int) int { return max(minCells, count*25/16) }

func (t *table) home(hash uint64) int {
	cell, _ := bits.Mul64(hash, uint64(len(t.cells)))
	return int(cell)
}

func (t *table) next(cell int) int {
	if cell++; cell == len(t.cells) {
		return 0
	}
	return cell
}

// seek returns the cell that holds f, or else the free one where it belongs.
func (t *table) seek(f fingerprint) int {
	cell := t.home(f.hash)
	for e := &t.cells[cell]; e.hash != 0 && (e.hash != f.hash || e.check != f.check); e = &t.cells[cell] {
		cell = t.next(cell)
	}
	return cell
}

// find returns the entry for f, or nil. It is valid until the table changes.
func (t *table) find(f fingerprint) *entry {
	if t.count == 0 {
		return nil
	}
	if e := &t.cells[t.seek(f)]; e.hash != 0 {
		return e
	}
	return nil
}

// insert adds an entry for f, which must be absent.
func (t *table) insert(f fingerprint) *entry {
	t.count++
	if t.count*5 > len(t.cells)*4 {
		t.resize(cellsFor(t.count))
	}
	e := &t.cells[t.seek(f)]
	e.hash, e.check = f.hash, f.check
	return e
}

// remove reports whether f was there.
func (t *table) remove(f fingerprint) bool {
	if t.find(f) == nil {
		return false
	}
	t.vacate(t.seek(f))
	return true
}

// vacate frees a cell, and moves back the entries that had probed past it.
func (t *table) vacate(hole int) {
	distance := func(from, to int) int {
		if to < from {
			to += len(t.cells)
		}
		return to - from
	}
	for cell := t.next(hole); t.cells[cell].hash != 0; cell = t.next(cell) {
		if distance(t.home(t.cells[cell].hash), cell) >= distance(hole, cell) {
			t.cells[hole], hole = t.cells[cell], cell
		}
	}
	t.cells[hole] = entry{}
	t.count--
}

// sweep removes what has expired, gives memory back, and returns how many went.
func (t *table) sweep(now int64) int {
	before := t.count
	for cell := range t.cells {
		for t.cells[cell].hash != 0 && t.cells[cell].expires <= now {
			t.vacate(cell)
		}
	}
	if t.count == 0 {
		t.cells = nil
	} else if 2*cellsFor(t.count) < len(t.cells) {
		t.resize(cellsFor(t.count))
	}
	return before - t.count
}

func (t *table) resize(size int) {
	old := t.cells
	t.cells = make([]entry, size)
	for i := range old {
		if e := &old[i]; e.hash != 0 {
			t.cells[t.seek(e.fingerprint())] = *e
		}
	}
}

func (e *entry) fingerprint() fingerprint { return fingerprint{e.hash, e.check} }

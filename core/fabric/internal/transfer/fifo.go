package transfer

// A fifo is a queue that keeps its storage. Its users bound its length.
type fifo[T any] struct {
	items []T // the length is a power of two
	first int
	count int
}

func (q *fifo[T]) len() int { return q.count }

// at is valid until the next push.
func (q *fifo[T]) at(i int) *T { return &q.items[(q.first+i)&(len(q.items)-1)] }

func (q *fifo[T]) push(item T) {
	if q.count == len(q.items) {
		grown := make([]T, max(4, 2*q.count))
		for i := range q.count {
			grown[i] = *q.at(i)
		}
		q.items, q.first = grown, 0
	}
	q.count++
	*q.at(q.count - 1) = item
}

func (q *fifo[T]) pop() T {
	var zero T
	item := *q.at(0)
	*q.at(0) = zero
	q.first++
	q.count--
	return item
}

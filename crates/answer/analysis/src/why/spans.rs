//! Stretches of time, and lists of them that are in order and apart.

use stackloom_model::Nanos;

/// A start and an end.
pub type Span = (Nanos, Nanos);

pub(super) fn length(spans: impl IntoIterator<Item = Span>) -> Nanos {
    spans.into_iter().map(|(start, end)| end - start).sum()
}

/// What two spans share, unless that is nothing.
pub(super) fn shared(a: Span, b: Span) -> Option<Span> {
    Some((a.0.max(b.0), a.1.min(b.1))).filter(|(start, end)| start < end)
}

/// The same time, in order and apart.
pub(super) fn united(mut spans: Vec<Span>) -> Vec<Span> {
    spans.sort_unstable();
    spans.dedup_by(|later, earlier| {
        let touches = later.0 <= earlier.1;
        if touches {
            earlier.1 = earlier.1.max(later.1);
        }
        touches
    });
    spans
}

/// The time of `spans` that is in none of `holes`.
pub(super) fn without(spans: &[Span], holes: &[Span]) -> Vec<Span> {
    let mut rest = Vec::new();
    for &(mut start, end) in spans {
        for hole in overlapping(holes, (start, end), |hole| *hole) {
            rest.extend((start < hole.0).then_some((start, hole.0)));
            start = hole.1;
        }
        rest.extend((start < end).then_some((start, end)));
    }
    rest
}

/// Those of `items` that overlap `span`. Their own spans are in order and apart.
pub(super) fn overlapping<T>(items: &[T], span: Span, span_of: impl Fn(&T) -> Span) -> &[T] {
    let items = &items[items.partition_point(|item| span_of(item).1 <= span.0)..];
    &items[..items.partition_point(|item| span_of(item).0 < span.1)]
}

/// As `partition_point`, but quick when the point is near the front.
#[inline]
pub(super) fn skip<T>(items: &[T], is_before: impl Fn(&T) -> bool) -> usize {
    let mut reach = 1;
    while reach < items.len() && is_before(&items[reach]) {
        reach *= 2;
    }
    items[..items.len().min(reach)].partition_point(is_before)
}

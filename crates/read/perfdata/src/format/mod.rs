//! The layout of perf.data, as `perf.data-file-format.txt` and `perf_event.h` describe it.

pub(crate) mod attr;
mod blocks;
mod compression;
mod input;
mod open;
pub(crate) mod record;
pub(crate) mod recording;
pub(crate) mod stream;

pub use open::is_perf_data;

#[inline]
pub(crate) fn words(bytes: &[u8]) -> impl DoubleEndedIterator<Item = u64> + ExactSizeIterator {
    bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word))
}

//! Reads each CPU's switches and wakes (`bpf/cpu_buffers.h`), merged by time.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use aya::maps::MapData;
use memmap2::{MmapOptions, MmapRaw};
use stackloom_model::Nanos;

use super::records::Head;

const CPU_BUFFER_SIZE: usize = 256 << 10;
const LONGEST_BUFFERED: usize = 208;

#[repr(C)]
struct CpuBuffer {
    written: u64,
    read: u64,
    bytes: [u8; CPU_BUFFER_SIZE + LONGEST_BUFFERED],
}

pub struct CpuBuffers {
    /// Hooks that are loaded later refer to its descriptor.
    _array: MapData,
    map: MmapRaw,
    /// The records that were taken out, as words for their alignment.
    taken: Vec<u64>,
    /// Where each lies in `taken`, the newest first.
    order: Vec<(Nanos, Range<u32>)>,
    read_at: Nanos,
}

impl CpuBuffers {
    pub fn new(array: MapData, cpus: u32) -> Result<Self> {
        let size = cpus as usize * size_of::<CpuBuffer>();
        let map = MmapOptions::new().len(size).map_raw(array.fd().as_fd().as_raw_fd())?;
        Ok(Self { _array: array, map, taken: Vec::new(), order: Vec::new(), read_at: 0 })
    }

    /// The oldest record, if it is no later than `time`, which must be in the past.
    #[inline]
    pub fn next_until(&mut self, time: Nanos) -> Option<&[u8]> {
        if self.order.is_empty() && time > self.read_at {
            self.read();
        }
        let (_, words) = self.order.pop_if(|record| record.0 <= time)?;
        Some(bytemuck::cast_slice(&self.taken[words.start as usize..words.end as usize]))
    }

    /// Takes only what was stamped before it began to look. Whatever led to such a record, on any
    /// CPU, was in its buffer by then.
    fn read(&mut self) {
        self.read_at = crate::now();
        self.taken.clear();
        for cpu in 0..self.map.len() / size_of::<CpuBuffer>() {
            // SAFETY: the map holds that many buffers. A hook writes `written` atomically and after
            // the whole record, and leaves the bytes from `read` up to it alone.
            unsafe {
                let buffer = self.map.as_mut_ptr().cast::<CpuBuffer>().add(cpu);
                let written =
                    AtomicU64::from_ptr(&raw mut (*buffer).written).load(Ordering::Acquire);
                let read = AtomicU64::from_ptr(&raw mut (*buffer).read);
                let mut position = read.load(Ordering::Relaxed);
                while position < written {
                    let bytes = (&raw const (*buffer).bytes).cast::<u8>();
                    let record = bytes.add(position as usize % CPU_BUFFER_SIZE);
                    let head = record.cast::<Head>().read();
                    if head.time > self.read_at {
                        break;
                    }
                    let size = (size_of::<Head>() + usize::from(head.body)).min(LONGEST_BUFFERED);
                    let start = self.taken.len() as u32;
                    self.taken
                        .extend_from_slice(std::slice::from_raw_parts(record.cast(), size / 8));
                    self.order.push((head.time, start..self.taken.len() as u32));
                    position += size as u64;
                }
                read.store(position, Ordering::Release);
            }
        }
        self.order.sort_by_key(|record| record.0);
        self.order.reverse();
    }
}

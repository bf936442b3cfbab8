//! Another process's memory.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::os::windows::io::AsRawHandle;

use rustc_hash::FxHashMap;
use stackloom_cpython::Memory;
use stackloom_win32::Process;
use windows_sys::Win32::System::Diagnostics::Debug::ReadProcessMemory;
use windows_sys::Win32::System::Memory::{MEMORY_BASIC_INFORMATION, VirtualQueryEx};

const PAGE: u64 = 4 << 10;
/// A walk's reads lie close together, and a call costs far more than its bytes.
const BLOCK: u64 = 16 << 10;
/// A hostile process can lay out its objects to make a walk all but endless, or huge.
const MAX_READS: u32 = 4_000_000;
const MAX_PIECES: usize = 4096;

/// Reads with one call each time.
pub struct Live<'a>(pub &'a Process);

impl Live<'_> {
    pub fn bytes(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        self.read(address, &mut bytes).map(|()| bytes)
    }

    /// From the page of `address` to the end of the pages that are like it.
    pub fn region(&self, address: u64) -> Range<u64> {
        let mut region = MEMORY_BASIC_INFORMATION::default();
        let size = size_of_val(&region);
        // SAFETY: the call fills no more than the stated size, and leaves zeros if it fails.
        unsafe { VirtualQueryEx(self.0.as_raw_handle(), address as _, &mut region, size) };
        region.BaseAddress as u64..region.BaseAddress as u64 + region.RegionSize as u64
    }
}

impl Memory for Live<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        let (process, buffer) = (self.0.as_raw_handle(), into.as_mut_ptr().cast());
        // SAFETY: the address is in the other process, and the buffer has the stated length.
        let is_read = unsafe {
            ReadProcessMemory(process, address as _, buffer, into.len(), std::ptr::null_mut())
        };
        (is_read != 0).then_some(())
    }
}

/// By address and length. `None` where not all of it is mapped.
type Pieces = FxHashMap<(u64, u64), Option<Vec<u8>>>;

/// A copy that fills as it is read, for one look at a thread.
pub struct Cached<'a> {
    live: Live<'a>,
    pieces: RefCell<Pieces>,
    reads: Cell<u32>,
    /// What has been copied already, with its address.
    stack: (u64, &'a [u8]),
}

impl<'a> Cached<'a> {
    pub fn new(process: &'a Process, stack: (u64, &'a [u8])) -> Self {
        Self { live: Live(process), pieces: RefCell::default(), reads: Cell::new(0), stack }
    }

    /// Fills the start of `into` from the aligned piece that holds `address`, and says how much.
    fn read_from_piece(&self, address: u64, size: u64, into: &mut [u8]) -> Option<usize> {
        let (mut pieces, start) = (self.pieces.borrow_mut(), address - address % size);
        (pieces.len() < MAX_PIECES).then_some(())?;
        let piece = pieces.entry((start, size)).or_insert_with(|| self.live.bytes(start, size));
        let rest = &piece.as_ref()?[(address - start) as usize..];
        let length = rest.len().min(into.len());
        into[..length].copy_from_slice(&rest[..length]);
        Some(length)
    }
}

impl Memory for Cached<'_> {
    fn read(&self, mut address: u64, mut into: &mut [u8]) -> Option<()> {
        self.reads.set(Some(self.reads.get() + 1).filter(|&reads| reads < MAX_READS)?);
        let in_stack = self.stack.1.get(address.wrapping_sub(self.stack.0) as usize..);
        if let Some(bytes) = in_stack.and_then(|rest| rest.get(..into.len())) {
            into.copy_from_slice(bytes);
            return Some(());
        }
        while !into.is_empty() {
            let length = (self.read_from_piece(address, BLOCK, into))
                .or_else(|| self.read_from_piece(address, PAGE, into))?;
            (address, into) = (address.checked_add(length as u64)?, &mut into[length..]);
        }
        Some(())
    }
}

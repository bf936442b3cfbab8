//! Walks a copy of a thread's stack.
//!
//! Call frame information gives each step. Only the instruction, stack and frame pointers are
//! followed; where a step needs more, or code has no tables, `guess` looks for the caller.

mod call_frames;
mod guess;
#[cfg(windows)]
mod pe;
mod rule;
mod scan;

pub(crate) use self::call_frames::CallFrames;
use self::rule::{Rule, Step};
use crate::image::Image;
use crate::space::{AddressSpace, Region};
use crate::{Files, Symbols};

/// With these, Go's runtime begins a stack or moves to another.
const GO_ROOTS: [&str; 6] = [
    "runtime.goexit",
    "runtime.mcall",
    "runtime.morestack",
    "runtime.mstart",
    "runtime.rt0_go",
    "runtime.systemstack",
];

const MAX_FRAMES: usize = 1 << 16;

/// How many frames the trials of guessed callers may walk in all, for one stack.
const TRIAL_BUDGET: usize = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    X86_64,
    Aarch64,
    X86,
}

impl Arch {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    fn word_size(self) -> u64 {
        if self == Self::X86 { 4 } else { 8 }
    }
}

/// The user-mode registers that unwinding needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    pub ip: u64,
    pub sp: u64,
    /// `None` for a blocked thread that was read without stopping it.
    pub fp: Option<u64>,
    /// The register that may hold the return address: aarch64's link register, or x86-64's `rdi`,
    /// where `vfork` keeps it. 0 if unknown.
    pub lr: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NativeFrame {
    /// An address inside the instruction being run: for a caller, one less than the return address.
    pub ip: u64,
    /// The frame's memory runs from here to the next frame's `sp`.
    pub sp: u64,
}

#[derive(Clone, Copy)]
struct Cursor {
    registers: Registers,
    /// `ip` is where the thread was stopped, and no return address.
    interrupted: bool,
}

impl Cursor {
    fn frame(&self) -> NativeFrame {
        let Registers { ip, sp, .. } = self.registers;
        NativeFrame { ip: ip.wrapping_sub((!self.interrupted).into()), sp }
    }
}

#[derive(Clone, Copy)]
struct Memory<'a> {
    arch: Arch,
    start: u64,
    bytes: &'a [u8],
}

impl Memory<'_> {
    #[inline]
    fn word(&self, address: u64) -> Option<u64> {
        let rest = self.bytes.get(usize::try_from(address.checked_sub(self.start)?).ok()?..)?;
        Some(match self.arch {
            Arch::X86 => u32::from_le_bytes(*rest.first_chunk()?).into(),
            _ => u64::from_le_bytes(*rest.first_chunk()?),
        })
    }

    /// Drops aarch64's pointer authentication code.
    fn code_address(&self, word: u64) -> u64 {
        if self.arch == Arch::Aarch64 { word & ((1 << 48) - 1) } else { word }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Root,
    OutOfStack,
    Lost,
}

struct Walker<'a> {
    files: &'a dyn Files,
    images: &'a mut [Image],
    space: &'a AddressSpace,
    pid: u32,
    memory: Memory<'a>,
    trial_budget: usize,
    perf_aliases: bool,
}

impl Symbols {
    /// Replaces `frames` with those of a thread, leaf first. `stack` is its memory from
    /// `registers.sp` upwards. Returns whether the last frame is the thread's outermost.
    pub fn unwind(
        &mut self,
        arch: Arch,
        pid: u32,
        registers: Registers,
        stack: &[u8],
        frames: &mut Vec<NativeFrame>,
    ) -> bool {
        let cursor = Cursor { registers, interrupted: true };
        frames.clear();
        frames.push(cursor.frame());
        let Some(process) = self.processes.get(&pid) else { return false };
        let mut walker = Walker {
            files: &*self.files,
            images: &mut self.images,
            space: &process.space,
            pid,
            memory: Memory { arch, start: registers.sp, bytes: stack },
            trial_budget: TRIAL_BUDGET,
            perf_aliases: self.detail.perf_aliases,
        };
        walker.walk(cursor, frames) == End::Root
            || frames.last().is_some_and(|last| walker.begins_go_stack(last.ip))
    }
}

impl<'a> Walker<'a> {
    fn begins_go_stack(&mut self, address: u64) -> bool {
        let image = self.code_at(address).map(|region| &self.images[region.image]);
        let is_go = matches!(image, Some(Image::File(file)) if file.binary.is_go());
        let symbol = is_go.then(|| self.symbol_at(address)).flatten();
        symbol.is_some_and(|name| GO_ROOTS.contains(&name.trim_end_matches(".abi0")))
    }

    /// Appends the callers of the frame at `cursor`.
    fn walk(&mut self, mut cursor: Cursor, frames: &mut Vec<NativeFrame>) -> End {
        let mut region = self.code_at(cursor.frame().ip);
        // Frames take room, though made-up tables can claim callers without reading the stack.
        let most = MAX_FRAMES.min(self.memory.bytes.len() / 4 + 8);
        while frames.len() < most {
            let caller = match self.step(cursor, region) {
                Step::Caller(caller) => caller,
                Step::End(end) => return end,
                Step::Unknown => return End::Lost,
            };
            // Only a function that has not called anything can do without a frame.
            if caller.registers.sp < cursor.registers.sp + u64::from(!cursor.interrupted) {
                return End::Lost;
            }
            let frame = caller.frame();
            if region.is_none_or(|at| !(at.mapping.start..at.mapping.end).contains(&frame.ip)) {
                region = self.code_at(frame.ip);
            }
            if region.is_none() {
                return End::Lost;
            }
            frames.push(frame);
            cursor = caller;
        }
        End::Lost
    }

    #[inline]
    fn step(&mut self, cursor: Cursor, region: Option<&Region>) -> Step {
        let memory = self.memory;
        #[cfg(windows)]
        if let Some(step) = region.and_then(|at| self.step_in_pe(cursor, at)) {
            return step;
        }
        let Some((call_frames, address)) =
            region.and_then(|at| self.call_frames(at, cursor.frame().ip))
        else {
            return self.guess_without_tables(cursor);
        };
        match call_frames.rule(address) {
            Rule::Root => Step::End(End::Root),
            Rule::Simple(rule) => match rule.apply(cursor, &memory) {
                Step::Unknown => {
                    let least = call_frames.least_frame_size(address);
                    self.search_for_frame(cursor, rule, least)
                }
                step => step,
            },
            Rule::Computed => {
                call_frames.compute(address, cursor, &memory).unwrap_or(Step::Unknown)
            }
            Rule::Aarch64Signal => rule::leave_aarch64_signal(cursor, &memory),
            Rule::Missing => self.guess_without_tables(cursor),
        }
    }

    fn code_at(&self, address: u64) -> Option<&'a Region> {
        self.space.find(address).filter(|region| !region.mapping.data)
    }

    /// The tables of the file in `region`, and what `address` is called there.
    #[inline]
    fn call_frames(&mut self, region: &Region, address: u64) -> Option<(&CallFrames, u64)> {
        match self.images[region.image].open(self.files, self.pid, &region.mapping) {
            Image::File(file) => {
                let address = file.binary.address_of_offset(region.mapping.offset_of(address))?;
                Some((file.call_frames(), address))
            }
            _ => None,
        }
    }
}

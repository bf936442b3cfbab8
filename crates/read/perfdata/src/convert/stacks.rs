//! From a sample's call chain, branch records or copy of the stack to named frames.

use std::ops::Range;

use rustc_hash::FxHashMap;
use stackloom_model::{ByteRange, Collector, FrameId, Interner, Stack, StackId};
use stackloom_symbols::{Arch, KERNEL_PID, Mapping, NativeFrame, Registers, Symbols};

use crate::attributes::Location;
use crate::format::attr::{Attr, branch_type, sample_type};
use crate::format::record::{KERNEL_MODE, Sample, USER_MODE};
use crate::format::words;
use crate::{Interface, Options, ScriptStacks};

/// Words of a call chain from here on say whose the following addresses are.
const CONTEXT_MAX: u64 = -4095i64 as u64;
const CONTEXT_KERNEL: u64 = -128i64 as u64;
const CONTEXT_USER: u64 = -512i64 as u64;
/// The user's part follows in a record of its own.
const CONTEXT_USER_DEFERRED: u64 = -640i64 as u64;

/// The default of `kernel.perf_event_max_stack`.
const KERNEL_DEPTH_LIMIT: usize = 127;

/// Stands for a hypervisor or a guest, whose mappings are not followed.
const FOREIGN_PID: u32 = u32::MAX - 1;

const MAX_CACHED: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Space {
    Kernel,
    User,
    /// User code whose inlined frames are wanted.
    UserInlined,
    Foreign,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Address {
    ip: u64,
    space: Space,
}

pub(super) struct Stacks {
    pub symbols: Symbols,
    arch: Option<Arch>,
    script: Option<ScriptStacks>,
    inlines: bool,
    /// Leaf first, until they are named.
    addresses: Vec<Address>,
    unwound: Vec<NativeFrame>,
    /// The digests of the addresses from the root down to each of them.
    digests: Vec<u64>,
    /// Stacks by digest. Most samples share all but a frame or two with an earlier one, so a
    /// search from the leaf ends at once, where a walk from the root would miss the cache at each
    /// frame. Two of a million digests are equal in one recording out of thirty million.
    /// Leaves, and stacks that have been seen only once, are left out: few of them come again.
    known: FxHashMap<u64, StackId>,
    newest: StackId,
    /// The places of pending events that lack their kernel frames, and of those in `postponed_ips`.
    postponed: Vec<(usize, Range<usize>)>,
    postponed_ips: Vec<u64>,
    locations: FxHashMap<(u64, Address), ByteRange>,
    encoded_locations: Vec<u8>,
}

impl Stacks {
    pub fn new(symbols: Symbols, arch: &str, options: &Options) -> Self {
        let arch = match arch {
            "x86_64" => Some(Arch::X86_64),
            "aarch64" | "arm64" => Some(Arch::Aarch64),
            "i386" | "i486" | "i586" | "i686" | "x86" => Some(Arch::X86),
            "" => Some(Arch::HOST),
            _ => None,
        };
        Self {
            symbols,
            arch,
            script: options.script,
            inlines: !options.no_inline
                && options.script.is_none_or(|script| script.interface == Interface::Handlers),
            addresses: Vec::new(),
            unwound: Vec::new(),
            digests: Vec::new(),
            known: FxHashMap::default(),
            newest: StackId::NONE,
            postponed: Vec::new(),
            postponed_ips: Vec::new(),
            locations: FxHashMap::default(),
            encoded_locations: Vec::new(),
        }
    }

    /// `is_unwound` says whether the recording has copies of stacks.
    pub fn preload(&mut self, file: &Mapping, is_unwound: bool) {
        self.symbols.preload(file, self.inlines && (is_unwound || self.script.is_none()));
    }

    /// Also says whether the stack lacks its outer frames. With `postpone`, the next event that is
    /// pushed gets its kernel frames only in [`Self::name_postponed`].
    pub fn stack(
        &mut self,
        sample: &Sample,
        attr: &Attr,
        postpone: bool,
        out: &mut Collector,
    ) -> (StackId, bool) {
        let pid = sample.origin.pid;
        self.addresses.clear();
        let mut is_cut = self.add_callchain(sample);
        if attr.branch_type & branch_type::CALL_STACK != 0 && !sample.branches.is_empty() {
            self.add_branch_stack(sample);
        } else if !sample.user_stack.is_empty()
            && self.addresses.last().is_none_or(|last| last.space == Space::Kernel)
        {
            is_cut = !self.add_unwound(sample);
        }
        if self.script.is_none() {
            is_cut |= self.drop_stray_callers(pid);
            if self.addresses.is_empty() && attr.samples(sample_type::IP) {
                let space = self.space(sample.cpu_mode, self.inlines);
                self.addresses.push(Address { ip: sample.ip, space });
            }
        }
        let is_cut = is_cut && self.script.is_none();
        if self.addresses.is_empty() {
            return (StackId::NONE, is_cut);
        }
        if postpone && self.addresses[0].space == Space::Kernel {
            let count = self.addresses.iter().take_while(|at| at.space == Space::Kernel).count();
            let start = self.postponed_ips.len();
            self.postponed_ips.extend(self.addresses.drain(..count).rev().map(|at| at.ip));
            self.postponed.push((out.pending(), start..start + count));
        }
        (self.name_addresses(pid, is_cut, &mut out.names), is_cut)
    }

    pub fn has_postponed(&self) -> bool {
        !self.postponed.is_empty()
    }

    /// Call it before the events are drained, and before the kernel's mappings change.
    pub fn name_postponed(&mut self, out: &mut Collector) {
        let ips = std::mem::take(&mut self.postponed_ips);
        for (event, range) in std::mem::take(&mut self.postponed) {
            let mut stack = out.pending_mut()[event].stack;
            for &ip in &ips[range] {
                let frame = self.symbols.kernel_frame(ip, &mut out.names);
                stack = out.names.intern(Stack { caller: stack, frame });
            }
            out.pending_mut()[event].stack = stack;
        }
    }

    fn name_addresses(&mut self, pid: u32, is_cut: bool, names: &mut Interner) -> StackId {
        if self.known.len() > MAX_CACHED {
            self.known.clear();
        }
        self.addresses.reverse();
        let versions = [self.symbols.version(pid), self.symbols.version(KERNEL_PID)];
        let mut digest = mix(mix(is_cut.into(), versions[0]), versions[1]);
        self.digests.clear();
        let callers = &self.addresses[..self.addresses.len().saturating_sub(1)];
        self.digests.extend(callers.iter().map(|address| {
            digest = mix(digest.wrapping_add(address.space as u64), address.ip);
            digest
        }));
        let mut prefixes = self.digests.iter().enumerate().rev();
        let longest = prefixes.find_map(|(at, digest)| Some((at + 1, *self.known.get(digest)?)));
        let (named, mut stack) = longest.unwrap_or_else(|| {
            let root = is_cut.then(|| names.cut_frame());
            (0, names.stack(root))
        });
        for (at, &address) in self.addresses.iter().enumerate().skip(named) {
            for &frame in frames(&mut self.symbols, pid, address, &mut [FrameId::NONE], names) {
                stack = names.intern(Stack { caller: stack, frame });
            }
            if stack > self.newest {
                self.newest = stack;
            } else if let Some(&digest) = self.digests.get(at) {
                self.known.insert(digest, stack);
            }
        }
        stack
    }

    /// Where the encoded [`Location`] of an address is, for [`Self::encoded`].
    pub fn locate(&mut self, pid: u32, cpu_mode: u8, ip: u64, names: &mut Interner) -> ByteRange {
        let address = Address { ip, space: self.space(cpu_mode, false) };
        let pid = if address.space == Space::Kernel { KERNEL_PID } else { pid };
        *self.locations.entry((self.symbols.version(pid), address)).or_insert_with(|| {
            let frame = frames(&mut self.symbols, pid, address, &mut [FrameId::NONE], names)[0];
            let (function, site) = (names[names[frame].function], names[names[frame].site]);
            let start = self.encoded_locations.len() as u32;
            if site.map_end != 0 {
                let module = names[function.module];
                let location = Location {
                    path: &names[module.path],
                    build_id: &names[module.build_id],
                    map_start: site.map_start,
                    map_end: site.map_end,
                    map_offset: self.symbols.mapping(pid, ip).map_or(0, |mapping| mapping.offset),
                    symbol: (!function.unnamed)
                        .then(|| (&*names[function.name], site.symbol_offset)),
                    symbol_start: site.symbol_start,
                    symbol_end: site.symbol_end,
                };
                location.encode(&mut self.encoded_locations);
            }
            ByteRange { start, len: self.encoded_locations.len() as u32 - start }
        })
    }

    /// As [`Self::locate`], for an address that may be the kernel's or the process's.
    pub fn locate_anywhere(&mut self, pid: u32, ip: u64, names: &mut Interner) -> ByteRange {
        let is_users = self.symbols.mapping(pid, ip).is_some() || ip >> 31 == 0;
        self.locate(pid, if is_users { USER_MODE } else { KERNEL_MODE }, ip, names)
    }

    pub fn encoded(&self, location: ByteRange) -> &[u8] {
        location.of(&self.encoded_locations)
    }

    /// Call it between samples, since it ends the life of spans.
    pub fn limit_locations(&mut self) {
        if self.locations.len() > MAX_CACHED / 8 {
            self.locations.clear();
            self.encoded_locations.clear();
        }
    }

    fn space(&self, cpu_mode: u8, inlines: bool) -> Space {
        match cpu_mode {
            KERNEL_MODE => Space::Kernel,
            USER_MODE if inlines => Space::UserInlined,
            USER_MODE => Space::User,
            _ => Space::Foreign,
        }
    }

    fn max_stack(&self) -> usize {
        self.script.map_or(usize::MAX, |script| script.max_stack)
    }

    fn recorded_user_space(&self) -> Space {
        self.space(USER_MODE, self.inlines && self.script.is_none())
    }

    /// Says whether the chain is known to stop short.
    fn add_callchain(&mut self, sample: &Sample) -> bool {
        let (user, limit) = (self.recorded_user_space(), self.max_stack());
        // A return address can lie in the next function, or in the next inlined call.
        let into_call = u64::from(self.script.is_none());
        let (mut space, mut back) = (user, 0);
        for word in words(sample.callchain) {
            match word {
                ..CONTEXT_MAX if self.addresses.len() >= limit => break,
                ..CONTEXT_MAX => {
                    self.addresses.push(Address { ip: word.saturating_sub(back), space });
                    back = into_call;
                }
                CONTEXT_USER_DEFERRED => return true,
                CONTEXT_KERNEL => (space, back) = (Space::Kernel, 0),
                CONTEXT_USER => (space, back) = (user, 0),
                _ => (space, back) = (Space::Foreign, 0),
            }
        }
        self.addresses.len() == KERNEL_DEPTH_LIMIT
    }

    /// With `--call-graph lbr`, the CPU keeps the calls that have not returned.
    fn add_branch_stack(&mut self, sample: &Sample) {
        let space = self.recorded_user_space();
        let kernel = self.addresses.iter().take_while(|at| at.space == Space::Kernel).count();
        self.addresses.truncate(kernel + 1);
        if self.script.is_some() || self.addresses.len() == kernel {
            self.addresses.truncate(kernel);
            self.addresses.extend(words(sample.branches).nth(1).map(|ip| Address { ip, space }));
        }
        self.addresses.extend(words(sample.branches).step_by(3).map(|ip| Address { ip, space }));
    }

    /// Says whether it reached the root.
    fn add_unwound(&mut self, sample: &Sample) -> bool {
        let set = &sample.user_registers;
        let (arch, [ip, sp, fp], lr) = match (self.arch, set.is_32_bit) {
            (Some(Arch::X86_64), false) => (Some(Arch::X86_64), [8, 7, 6], set.get(5)),
            (Some(Arch::X86_64 | Arch::X86), _) => (Some(Arch::X86), [8, 7, 6], None),
            (Some(Arch::Aarch64), false) => (Some(Arch::Aarch64), [32, 31, 29], set.get(30)),
            _ => (None, [0; 3], None),
        };
        let space = self.space(USER_MODE, self.inlines);
        let (Some(arch), Some(ip), Some(sp)) = (arch, set.get(ip), set.get(sp)) else {
            self.addresses
                .extend((sample.cpu_mode == USER_MODE).then_some(Address { ip: sample.ip, space }));
            return false;
        };
        let registers = Registers { ip, sp, fp: set.get(fp), lr: lr.unwrap_or(0) };
        let (pid, limit) = (sample.origin.pid, self.max_stack());
        // perf cannot read the copy's last word, and ends a cut stack with an address of all ones.
        let unread = if self.script.is_some() { 8 } else { 0 };
        let stack = &sample.user_stack[..sample.user_stack.len().saturating_sub(unread)];
        let is_whole = self.symbols.unwind(arch, pid, registers, stack, &mut self.unwound);
        let end = (self.script.is_some() && !is_whole).then_some(u64::MAX);
        if self.symbols.mapping(pid, ip).is_some() || sample.cpu_mode == USER_MODE {
            let ips = self.unwound.iter().map(|frame| frame.ip).chain(end);
            self.addresses.extend(ips.take(limit).map(|ip| Address { ip, space }));
        }
        is_whole
    }

    /// Code without frame pointers sends the kernel's walk astray, into words that are no code.
    fn drop_stray_callers(&mut self, pid: u32) -> bool {
        let depth = self.addresses.len();
        while let [_, .., outermost] = self.addresses[..]
            && matches!(outermost.space, Space::User | Space::UserInlined)
            && self.symbols.mapping(pid, outermost.ip).is_none_or(|mapping| mapping.data)
        {
            self.addresses.pop();
        }
        self.addresses.len() < depth
    }
}

/// One round of a multiply-and-fold hash.
#[inline]
fn mix(digest: u64, word: u64) -> u64 {
    let fold = |a: u64, b: u64| {
        let product = u128::from(a) * u128::from(b);
        product as u64 ^ (product >> 64) as u64
    };
    fold(digest ^ fold(word ^ 0xa076_1d64_78bd_642f, 0xe703_7ed1_a0b4_28db), 0x9e37_79b9_7f4a_7c15)
}

fn frames<'a>(
    symbols: &'a mut Symbols,
    pid: u32,
    Address { ip, space }: Address,
    kernel: &'a mut [FrameId; 1],
    names: &mut Interner,
) -> &'a [FrameId] {
    match space {
        Space::Kernel => {
            *kernel = [symbols.kernel_frame(ip, names)];
            kernel
        }
        Space::Foreign => symbols.frames(FOREIGN_PID, ip, false, names),
        _ => symbols.frames(pid, ip, space == Space::UserInlined, names),
    }
}

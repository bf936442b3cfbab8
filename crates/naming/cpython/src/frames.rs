//! Walks a thread's frames, and copies each code object on first sight.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::heap::{Heap, at};
use crate::{ABSENT, Code, CodeKey, GcState, Memory};

/// A deeper stack is cut, and counted as such.
const MAX_FRAMES: usize = 4096;
const MAX_KNOWN_CODE: usize = 1 << 15;
/// Thousands of code objects can share one huge line table, and each gets a copy.
const MAX_NEW_CODE_BYTES: usize = 16 << 20;
/// Holds the fields that are read of a frame, or of a code object, in every version.
const HEAD_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct PythonFrame {
    pub code: CodeKey,
    /// The instruction being run, in bytes from the start of the bytecode.
    pub offset: i32,
    /// Where the interpreter keeps this frame. A coroutine's frame leads to its task.
    pub address: u64,
    /// On the outermost frame that one native call of the evaluator runs, an address inside that
    /// call's native frame (1 before Python 3.11, which has no such record); else 0.
    pub entry: u64,
    /// Set on a thread's innermost frame alone.
    pub gc: GcState,
}

/// What a walk found, besides the frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Walk {
    /// It stopped before the outermost frame.
    pub cut: bool,
    /// The outermost coroutine.
    pub coroutine: Option<PythonFrame>,
}

/// A freed code object's address is reused at once, often with its strings' addresses too. What
/// tells the two apart is `co_version` or, before 3.12, the hash of the name.
type Identity = [u64; 5];

#[derive(Clone, Copy, Default)]
struct Seen {
    identity: Identity,
    key: CodeKey,
    is_coroutine: bool,
    checked_in_walk: u64,
}

struct Head([u8; HEAD_BYTES]);

impl Head {
    #[inline]
    fn fill(&mut self, memory: &impl Memory, address: u64, length: u32) -> Option<()> {
        memory.read(address, self.0.get_mut(..length as usize)?)
    }

    #[inline]
    fn field<const N: usize>(&self, offset: u32) -> Option<[u8; N]> {
        self.0.get(offset as usize..)?.first_chunk().copied()
    }

    #[inline]
    fn word(&self, offset: u32) -> Option<u64> {
        self.field(offset).map(u64::from_le_bytes)
    }

    #[inline]
    fn int(&self, offset: u32) -> Option<u32> {
        self.field(offset).map(u32::from_le_bytes)
    }

    #[inline]
    fn byte(&self, offset: u32) -> Option<u32> {
        self.0.get(offset as usize).map(|&byte| byte.into())
    }
}

#[derive(Default)]
pub(crate) struct Walker {
    seen: FxHashMap<u64, Seen>,
    walks: u64,
    /// The address and the facts of the code that was looked up last.
    last: (u64, CodeKey, bool),
    code_type: Option<u64>,
    greenlet_hubs: FxHashSet<CodeKey>,
    pub new_code: Vec<(CodeKey, Code)>,
    /// Copied since `begin`. Code beyond the limit cuts the stack, until a later walk.
    new_code_bytes: usize,
}

impl Walker {
    pub fn forget_code(&mut self) {
        self.seen = FxHashMap::default();
        self.greenlet_hubs.clear();
    }

    /// From here on, each code object is checked afresh, once.
    pub fn begin(&mut self) {
        self.walks += 1;
        self.last = Default::default();
        self.new_code_bytes = 0;
        if self.seen.len() > MAX_KNOWN_CODE {
            self.forget_code();
        }
    }

    /// `states` are those of one thread in the interpreters that it is in, innermost first.
    pub fn walk<M: Memory>(
        &mut self,
        heap: &Heap<M>,
        mut states: impl Iterator<Item = u64>,
        frames: &mut Vec<PythonFrame>,
    ) -> Walk {
        self.begin();
        frames.clear();
        let mut coroutine = None;
        let followed = states.try_for_each(|state| {
            let cframe = heap.word(state, heap.layout.thread_frame)?;
            self.follow(heap, innermost(heap, state)?, cframe, frames, &mut coroutine)
        });
        Walk { cut: followed.is_none(), coroutine }
    }

    /// A frame that is on no thread's stack and its callers, leaf first, if all can be read.
    pub fn suspended_stack<M: Memory>(
        &mut self,
        heap: &Heap<M>,
        leaf: u64,
    ) -> Option<Vec<PythonFrame>> {
        let mut frames = Vec::new();
        self.follow(heap, leaf, 0, &mut frames, &mut None).map(|()| frames)
    }

    pub fn is_greenlet_hub(&self, code: CodeKey) -> bool {
        self.greenlet_hubs.contains(&code)
    }

    fn follow<M: Memory>(
        &mut self,
        heap: &Heap<M>,
        mut address: u64,
        mut cframe: u64,
        frames: &mut Vec<PythonFrame>,
        coroutine: &mut Option<PythonFrame>,
    ) -> Option<()> {
        let layout = heap.layout;
        let mut head = Head([0; HEAD_BYTES]);
        // Each frame may have an entry record of its own.
        for _ in 0..2 * MAX_FRAMES {
            if address == 0 {
                return Some(());
            }
            head.fill(heap.memory, address, frame_length(heap))?;
            if head.byte(layout.frame_owner).is_some_and(|owner| owner >= layout.frame_entry_owner)
            {
                if let Some(run) = frames.last_mut().filter(|run| run.entry == 0) {
                    run.entry = address;
                }
            } else if frames.len() == MAX_FRAMES {
                break;
            } else {
                let (mut frame, is_coroutine) = self.decode(heap, address, &head)?;
                if layout.frame_owner == ABSENT {
                    frame.entry = 1;
                } else if cframe != 0 && head.byte(layout.frame_is_entry) == Some(1) {
                    frame.entry = cframe;
                    cframe = heap.word(cframe, layout.cframe_previous)?;
                }
                if is_coroutine {
                    *coroutine = Some(frame);
                }
                frames.push(frame);
            }
            address = head.word(layout.frame_previous)?;
        }
        None
    }

    /// One frame that is on no thread's stack.
    pub fn frame<M: Memory>(&mut self, heap: &Heap<M>, address: u64) -> Option<PythonFrame> {
        let mut head = Head([0; HEAD_BYTES]);
        head.fill(heap.memory, address, frame_length(heap))?;
        Some(self.decode(heap, address, &head)?.0)
    }

    #[inline]
    fn decode<M: Memory>(
        &mut self,
        heap: &Heap<M>,
        address: u64,
        head: &Head,
    ) -> Option<(PythonFrame, bool)> {
        let layout = heap.layout;
        let code = head.word(layout.frame_code)? & !u64::from(layout.frame_code_tags);
        if code != self.last.0 || code == 0 {
            let seen = self.identify(heap, code)?;
            self.last = (code, seen.key, seen.is_coroutine);
        }
        let offset = if layout.frame_lasti_scale != 0 {
            head.int(layout.frame_instruction)?.wrapping_mul(layout.frame_lasti_scale)
        } else {
            let bytecode = match head.int(layout.frame_tlbc_index) {
                None | Some(0) => at(code, layout.code_bytecode),
                Some(index) => {
                    let copies = at(heap.pointer(code, layout.code_tlbc)?, layout.tlbc_entries);
                    heap.word(copies, index.checked_mul(8)?)?
                }
            };
            head.word(layout.frame_instruction)?.wrapping_sub(bytecode) as u32
        };
        let frame = PythonFrame {
            code: self.last.1,
            offset: offset as i32,
            address,
            ..PythonFrame::default()
        };
        Some((frame, self.last.2))
    }

    fn identify<M: Memory>(&mut self, heap: &Heap<M>, address: u64) -> Option<Seen> {
        let layout = heap.layout;
        let known = self.seen.get_mut(&address);
        if let Some(seen) = known.as_deref().filter(|seen| seen.checked_in_walk == self.walks) {
            return Some(*seen);
        }
        let mut head = Head([0; HEAD_BYTES]);
        head.fill(heap.memory, address, layout.code_bytecode.min(layout.code_line_table + 24))?;
        let identity = [
            match layout.code_version {
                ABSENT => heap.word(head.word(layout.code_name)?, layout.str_hash)?,
                offset => heap.int(address, offset)?.into(),
            },
            head.word(layout.code_qualname)?,
            head.word(layout.code_filename)?,
            head.word(layout.code_line_table)?,
            head.int(layout.code_first_line)?.into(),
        ];
        if let Some(seen) = known.filter(|seen| seen.identity == identity) {
            seen.checked_in_walk = self.walks;
            return Some(*seen);
        }

        // A frame that is being torn down may point to something else.
        let class = head.word(layout.object_type)?;
        if self.code_type != Some(class) {
            self.code_type = Some(heap.is(address, "code").then_some(class)?);
        }
        let code =
            (self.new_code_bytes < MAX_NEW_CODE_BYTES).then(|| read_code(heap, address))??;
        self.new_code_bytes += code.bytes();
        let key = code.key();
        if code.is_greenlet_hub() {
            self.greenlet_hubs.insert(key);
        }
        let seen =
            Seen { identity, key, is_coroutine: code.is_coroutine(), checked_in_walk: self.walks };
        self.seen.insert(address, seen);
        self.new_code.push((key, code));
        Some(seen)
    }
}

pub(crate) fn read_code<M: Memory>(heap: &Heap<M>, address: u64) -> Option<Code> {
    let layout = heap.layout;
    Some(Code {
        qualname: heap.str(heap.pointer(address, layout.code_qualname)?)?,
        filename: heap.str(heap.pointer(address, layout.code_filename)?)?,
        first_line: heap.int(address, layout.code_first_line)?,
        flags: heap.int(address, layout.code_flags)?,
        line_table: heap.bytes(heap.pointer(address, layout.code_line_table)?)?,
    })
}

/// How much of a frame holds the fields that a walk reads.
#[inline]
fn frame_length<M>(heap: &Heap<M>) -> u32 {
    match heap.layout.frame_owner {
        ABSENT => heap.layout.frame_instruction + 4,
        owner => owner + 1,
    }
}

/// The thread's innermost frame, or 0.
pub(crate) fn innermost<M: Memory>(heap: &Heap<M>, state: u64) -> Option<u64> {
    let link = heap.word(state, heap.layout.thread_frame)?;
    match heap.layout.cframe_frame {
        ABSENT => Some(link),
        offset => heap.word(link, offset),
    }
}

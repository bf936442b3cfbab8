//! Rebuilds the raw stack of a sample, and names it.

use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_model::{Collector, Interner, Nanos, StackId};
use stackloom_provider::heap::{Allocation, LIBRARY, PIECE_BYTES, StackHistory};
use stackloom_resolve::linux::Files;
use stackloom_resolve::{Code, CodeKey, RawStack, Registers, Resolver};

/// Well above what an honest sampler sends before it starts afresh.
const MAX_CODE_BYTES: usize = 64 << 20;

/// What one sampler's later messages rely on.
#[derive(Default)]
pub struct Context {
    history: StackHistory,
    codes: FxHashMap<CodeKey, Code>,
    code_bytes: usize,
}

pub struct Stacks {
    pub resolver: Resolver,
    /// The code that the resolver has been given in its present epoch. A key is the hash of its
    /// code, which is checked, so no process can rename the code of another.
    defined: FxHashSet<CodeKey>,
    epoch: u32,
    bytes: Vec<u8>,
}

impl Stacks {
    pub fn new(files: Files) -> Self {
        let resolver = Resolver::new(files);
        Self { resolver, defined: FxHashSet::default(), epoch: 0, bytes: Vec::new() }
    }

    pub fn forget(&mut self, pid: u32) {
        self.resolver.forget(pid);
    }

    /// `None` if the message is damaged.
    pub fn resolve(
        &mut self,
        pid: u32,
        sample: &mut Allocation,
        context: &mut Context,
        time: Nanos,
        out: &mut Collector,
    ) -> Option<StackId> {
        if sample.is_fresh {
            *context = Context::default();
        }
        for (key, code) in sample.new_code.drain(..) {
            context.code_bytes += code.bytes();
            (context.code_bytes <= MAX_CODE_BYTES && key == code.key()).then_some(())?;
            context.codes.insert(key, code);
        }
        if std::mem::replace(&mut self.epoch, self.resolver.code_epoch()) != self.epoch {
            self.defined.clear();
        }
        for frame in sample.python.iter() {
            if !self.defined.contains(&frame.code) {
                self.resolver.define_code(frame.code, context.codes.get(&frame.code)?.clone());
                self.defined.insert(frame.code);
            }
        }
        let pieces = sample.pieces.into();
        context.history.apply(sample.history, pieces, sample.changes, &mut self.bytes)?;

        let [ip, sp, fp, lr] = sample.registers;
        let raw = RawStack {
            pid,
            registers: Some(Registers { ip, sp, fp: Some(fp), lr }),
            stack: self.bytes.get(sp as usize % PIECE_BYTES..).unwrap_or_default(),
            python: &sample.python,
            python_cut: sample.python_cut,
        };
        let stack = self.resolver.resolve(&raw, time, out);
        Some(without_sampler(stack, &out.names))
    }
}

/// The stack down to the code that called the allocator.
fn without_sampler(mut stack: StackId, names: &Interner) -> StackId {
    while !stack.is_none() && leaf_module(stack, names) == LIBRARY {
        stack = names[stack].caller;
    }
    stack
}

pub fn leaf_module(stack: StackId, names: &Interner) -> &str {
    let function = names[names[names[stack].frame].function];
    &names[names[function.module].name]
}

pub fn leaf_name(stack: StackId, names: &Interner) -> &str {
    &names[names[names[names[stack].frame].function].name]
}

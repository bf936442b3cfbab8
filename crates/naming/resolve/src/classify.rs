//! What kind of function a native frame is in a Python process, and which are hidden as plumbing.

use rustc_hash::FxHashMap;
use stackloom_model::{Frame, FrameId, Function, FunctionKind, Interner};
use stackloom_symbols::{GENERATED_CODE, Symbols};

use crate::Mapped;
use crate::builtins::Builtins;
use crate::gc::GcEvidence;

const WINDOWS_RUNTIME: [&str; 5] = ["ntdll.", "kernel32.", "kernelbase.", "ucrtbase.", "vcruntime"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FrameClass {
    /// Outside the interpreter.
    Foreign,
    CLibrary,
    Greenlet,
    /// `_PyEval_EvalFrameDefault`.
    Evaluator,
    /// `Py_BytesMain` and its like: the program is the `python` command.
    Launcher,
    /// A function that Python code calls by name, or the garbage collector.
    Builtin,
    /// The rest of the interpreter's C API, public or not.
    Api,
    /// The `main` of a program that has the interpreter linked into it.
    Main,
    Internal,
    /// Internal, and without a symbol.
    Unnamed,
    /// Plumbing outside the interpreter: that of `python -X perf`, of stackloom's call tracer
    /// and present hooks, of thread-local variables, of Cython, and the code of CPython's JIT.
    Trampoline,
    /// Code made at run time, for which no runtime has given a name.
    Generated,
}

/// A native function in both forms.
#[derive(Clone, Copy)]
pub(crate) struct Classified {
    pub class: FrameClass,
    pub shown: FrameId,
    pub hidden: FrameId,
    pub gc: GcEvidence,
}

#[derive(Default)]
pub(crate) struct Classifier(FxHashMap<FrameId, Classified>);

impl Classifier {
    /// `interpreter` is the mapping of `address`, if that is the interpreter's.
    #[inline]
    pub fn classify(
        &mut self,
        frame: FrameId,
        (pid, address): (u32, u64),
        interpreter: Option<&Mapped>,
        symbols: &mut Symbols,
        names: &mut Interner,
    ) -> &mut Classified {
        self.0.entry(frame).or_insert_with(|| {
            let mut function = names[names[frame].function];
            let class = match interpreter {
                None => class_outside(&function, names),
                Some(mapped) => {
                    let builtin = builtin_before(mapped, address).filter(|&(start, _)| {
                        symbols.frames(pid, start, false, names).first() == Some(&frame)
                    });
                    if let Some((_, name)) = builtin.filter(|_| function.unnamed) {
                        function.name = names.string(name);
                        function.unnamed = false;
                    }
                    let symbol = names[function.name].clone();
                    // Compilers add suffixes such as `.cold` and `.lto_priv.0`.
                    if let Some((name, _)) = symbol.split_once('.').filter(|_| !function.unnamed) {
                        function.name = names.string(name);
                    }
                    class_inside(&function, builtin.is_some(), names)
                }
            };
            let gc = GcEvidence::of_name(interpreter.map(|_| &*names[function.name]));
            let mut form = |plumbing| {
                let function = names.intern(Function { plumbing, ..function });
                names.intern(Frame { function, ..names[frame] })
            };
            Classified { class, shown: form(false), hidden: form(true), gc }
        })
    }

    pub fn gc_evidence(&mut self, frame: FrameId) -> Option<&mut GcEvidence> {
        Some(&mut self.0.get_mut(&frame)?.gc)
    }
}

fn builtin_before(mapped: &Mapped, address: u64) -> Option<(u64, &str)> {
    let file = mapped.file.as_ref()?;
    let bias = mapped.bias()?;
    let type_name = mapped.interpreter()?.offsets.objects.type_name;
    let builtins = file.builtins.get_or_init(|| Builtins::find(&file.binary, type_name));
    let (start, name) = builtins.before(address.wrapping_sub(bias))?;
    Some((start.wrapping_add(bias), name))
}

fn begins(name: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

fn class_outside(function: &Function, names: &Interner) -> FrameClass {
    let module = &names[names[function.module].name];
    match function.kind {
        FunctionKind::Python => FrameClass::Trampoline,
        _ if &*names[function.name] == GENERATED_CODE => FrameClass::Generated,
        _ if begins(&names[function.name], &["__tls_get_addr", "__Pyx_"]) => FrameClass::Trampoline,
        _ if begins(module, &["_provider.", "libstackloom_"]) => FrameClass::Trampoline,
        _ if begins(module, &["libc.", "libc-", "libpthread", "ld-"]) => FrameClass::CLibrary,
        _ if cfg!(windows) && begins(&module.to_lowercase(), &WINDOWS_RUNTIME) => {
            FrameClass::CLibrary
        }
        _ if module.starts_with("_greenlet.") => FrameClass::Greenlet,
        _ => FrameClass::Foreign,
    }
}

fn class_inside(function: &Function, has_method_entry: bool, names: &Interner) -> FrameClass {
    match &*names[function.name] {
        _ if function.unnamed => FrameClass::Unnamed,
        "_PyEval_EvalFrameDefault" => FrameClass::Evaluator,
        "Py_BytesMain" | "Py_Main" | "Py_RunMain" => FrameClass::Launcher,
        "gc_collect_main" | "_PyGC_Collect" => FrameClass::Builtin,
        "main" => FrameClass::Main,
        name if begins(name, &["Py", "_Py", "_TAIL_CALL_"]) || name.contains("vectorcall") => {
            FrameClass::Api
        }
        name if has_method_entry || name.starts_with("builtin_") => FrameClass::Builtin,
        // CPython has no C++ or Rust, so this is the program that embeds it.
        name if name.contains("::") => FrameClass::Foreign,
        _ => FrameClass::Internal,
    }
}

/// Says of each native frame, leaf first, whether it is plumbing. The first `leaves` of them lie
/// below the innermost Python frame.
pub(crate) fn plumbing(classes: &[FrameClass], leaves: usize) -> impl Iterator<Item = bool> {
    use FrameClass::*;
    // What a builtin does to get its own work done is not plumbing, until it calls the C API.
    let builtin = classes[..leaves].iter().position(|&class| class == Builtin).unwrap_or(0);
    let working = classes[..builtin].iter().rposition(|&class| class == Api).unwrap_or(0)..builtin;
    let outermost = classes.iter().rposition(|class| matches!(class, Launcher | Api | Evaluator));
    let root = outermost.map_or(classes.len(), |index| index + 1);
    let is_embedded = outermost.is_some_and(|index| classes[index] != Launcher)
        && classes[root..].iter().any(|class| matches!(class, Foreign | Main));
    classes.iter().enumerate().map(move |(index, class)| match class {
        _ if index >= root => !is_embedded && !matches!(class, Builtin),
        Foreign | Generated | CLibrary | Builtin | Main => false,
        Internal => !working.contains(&index),
        Greenlet | Evaluator | Launcher | Api | Unnamed | Trampoline => true,
    })
}

//! What part a native function plays in a Python process, and which are hidden as plumbing.

use rustc_hash::FxHashMap;
use stackloom_model::{Frame, FrameId, Function, FunctionKind, Interner};
use stackloom_symbols::Symbols;

use crate::Mapped;
use crate::builtins::Builtins;

const WINDOWS_RUNTIME: [&str; 5] = ["ntdll.", "kernel32.", "kernelbase.", "ucrtbase.", "vcruntime"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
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
    /// and present hooks, and of thread-local variables.
    Trampoline,
}

/// A native function in both forms.
#[derive(Clone, Copy)]
pub(crate) struct Cast {
    pub role: Role,
    pub shown: FrameId,
    pub hidden: FrameId,
}

#[derive(Default)]
pub(crate) struct Roles(FxHashMap<FrameId, Cast>);

impl Roles {
    /// `interpreter` is the mapping of `address`, if that is the interpreter's.
    #[inline]
    pub fn cast(
        &mut self,
        frame: FrameId,
        (pid, address): (u32, u64),
        interpreter: Option<&Mapped>,
        symbols: &mut Symbols,
        names: &mut Interner,
    ) -> Cast {
        *self.0.entry(frame).or_insert_with(|| {
            let mut function = names[names[frame].function];
            let role = match interpreter {
                None => role_outside(&function, names),
                Some(mapped) => {
                    let builtin = builtin_before(mapped, address).filter(|&(start, _)| {
                        symbols.frames(pid, start, false, names).first() == Some(&frame)
                    });
                    if let Some((_, name)) = builtin.filter(|_| function.unnamed) {
                        (function.name, function.unnamed) = (names.string(name), false);
                    }
                    let symbol = names[function.name].clone();
                    // Compilers add suffixes such as `.cold` and `.lto_priv.0`.
                    if let Some((name, _)) = symbol.split_once('.').filter(|_| !function.unnamed) {
                        function.name = names.string(name);
                    }
                    role_inside(&function, builtin.is_some(), names)
                }
            };
            let mut form = |plumbing| {
                let function = names.intern(Function { plumbing, ..function });
                names.intern(Frame { function, ..names[frame] })
            };
            Cast { role, shown: form(false), hidden: form(true) }
        })
    }
}

fn builtin_before(mapped: &Mapped, address: u64) -> Option<(u64, &str)> {
    let (file, bias) = (mapped.file.as_ref()?, mapped.bias()?);
    let type_name = mapped.interpreter()?.offsets.objects.type_name;
    let builtins = file.builtins.get_or_init(|| Builtins::find(&file.binary, type_name));
    let (start, name) = builtins.before(address.wrapping_sub(bias))?;
    Some((start.wrapping_add(bias), name))
}

fn begins(name: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

fn role_outside(function: &Function, names: &Interner) -> Role {
    let module = &names[names[function.module].name];
    match function.kind {
        FunctionKind::Python => Role::Trampoline,
        _ if names[function.name].starts_with("__tls_get_addr") => Role::Trampoline,
        _ if begins(module, &["_provider.", "libstackloom_"]) => Role::Trampoline,
        _ if begins(module, &["libc.", "libc-", "libpthread", "ld-"]) => Role::CLibrary,
        _ if cfg!(windows) && begins(&module.to_lowercase(), &WINDOWS_RUNTIME) => Role::CLibrary,
        _ if module.starts_with("_greenlet.") => Role::Greenlet,
        _ => Role::Foreign,
    }
}

fn role_inside(function: &Function, has_method_entry: bool, names: &Interner) -> Role {
    match &*names[function.name] {
        _ if function.unnamed => Role::Unnamed,
        "_PyEval_EvalFrameDefault" => Role::Evaluator,
        "Py_BytesMain" | "Py_Main" | "Py_RunMain" => Role::Launcher,
        "gc_collect_main" | "_PyGC_Collect" => Role::Builtin,
        "main" => Role::Main,
        name if begins(name, &["Py", "_Py", "_TAIL_CALL_"]) || name.contains("vectorcall") => {
            Role::Api
        }
        name if has_method_entry || name.starts_with("builtin_") => Role::Builtin,
        // CPython has no C++ or Rust, so this is the program that embeds it.
        name if name.contains("::") => Role::Foreign,
        _ => Role::Internal,
    }
}

/// Says of each native frame, leaf first, whether it is plumbing. The first `leaves` of them lie
/// below the innermost Python frame.
pub(crate) fn plumbing(roles: &[Role], leaves: usize) -> impl Iterator<Item = bool> {
    use Role::*;
    // What a builtin does to get its own work done is not plumbing, until it calls the C API.
    let builtin = roles[..leaves].iter().position(|&role| role == Builtin).unwrap_or(0);
    let working = roles[..builtin].iter().rposition(|&role| role == Api).unwrap_or(0)..builtin;
    let outermost = roles.iter().rposition(|role| matches!(role, Launcher | Api | Evaluator));
    let root = outermost.map_or(roles.len(), |index| index + 1);
    let is_embedded = outermost.is_some_and(|index| roles[index] != Launcher)
        && roles[root..].iter().any(|role| matches!(role, Foreign | Main));
    roles.iter().enumerate().map(move |(index, role)| match role {
        _ if index >= root => !is_embedded && !matches!(role, Builtin),
        Foreign | CLibrary | Builtin | Main => false,
        Internal => !working.contains(&index),
        Greenlet | Evaluator | Launcher | Api | Unnamed | Trampoline => true,
    })
}

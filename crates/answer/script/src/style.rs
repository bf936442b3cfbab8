//! Tells the two kinds of perf script apart, before either runs.

use std::path::{Path, PathBuf};

use stackloom_perfdata::Interface;

const HANDLERS: [&str; 4] = ["process_event", "trace_begin", "trace_end", "trace_unhandled"];
/// How many files are read in search of an import.
const MAX_FILES: usize = 32;

/// A script is a program for the `perf` module if it imports that, itself or through a file beside
/// it. A script that has handlers may import it too, and is a program only if it makes a session.
pub fn interface_of(script: &Path) -> Interface {
    let read = |path: &Path| {
        // A pipe could be read only once, and that is for the interpreter.
        let bytes = path.is_file().then(|| std::fs::read(path).ok()).flatten();
        String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
    };
    let mut files: Vec<PathBuf> = vec![script.into()];
    let mut imports_perf = false;
    let mut makes_session = false;
    for index in 0..MAX_FILES {
        let Some(text) = files.get(index).map(|file| read(file)) else { break };
        makes_session |= text.contains(".process_events");
        for module in imported_modules(&text) {
            let neighbour = script.with_file_name(format!("{module}.py"));
            imports_perf |= matches!(&*module, "perf" | "stackloom.perf");
            if neighbour.is_file() && !files.contains(&neighbour) {
                files.push(neighbour);
            }
        }
    }
    match imports_perf && (makes_session || !defines_handler(&read(script))) {
        true => Interface::Module,
        false => Interface::Handlers,
    }
}

/// For `from a import b`, these are `a` and `a.b`.
fn imported_modules(text: &str) -> Vec<String> {
    let names = |list: &str| -> Vec<String> {
        let items = list.split(',').map(|item| item.trim_start_matches([' ', '(']));
        items.filter_map(|item| item.split([' ', '\t', ')']).next()).map(Into::into).collect()
    };
    let code = text.lines().map(|line| line.split('#').next().unwrap_or_default());
    let mut modules = Vec::new();
    for statement in code.flat_map(|line| line.split([';', ':'])).map(str::trim) {
        if let Some(list) = statement.strip_prefix("import ") {
            modules.extend(names(list));
        } else if let Some(rest) = statement.strip_prefix("from ")
            && let Some((package, list)) = rest.split_once(" import")
        {
            let package = package.trim();
            modules.push(package.into());
            modules.extend(names(list).iter().map(|name| format!("{package}.{name}")));
        }
    }
    modules
}

fn defines_handler(text: &str) -> bool {
    let mut functions =
        text.lines().filter_map(|line| line.strip_prefix("def ")?.split('(').next());
    functions.any(|name| HANDLERS.contains(&name) || name.trim_matches('_').contains("__"))
}

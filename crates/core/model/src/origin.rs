//! The one definition of the user's own code.
//!
//! The user's `--own` decides first. Then comes what the recorder saw of how a file was installed,
//! which [`Function::origin`] holds. Other tools' files and older traces have only the path.

use std::sync::LazyLock;

use rustc_hash::FxHashSet;
use wildmatch::WildMatch;

use crate::{Function, FunctionKind, Origin, Tables};

/// The names of `sys.stdlib_module_names`, from 3.10 to 3.15, that are written in Python.
static STANDARD_MODULES: LazyLock<FxHashSet<&str>> =
    LazyLock::new(|| include_str!("standard_modules.txt").split_whitespace().collect());

const SEPARATORS: [char; 2] = ['/', '\\'];

impl Function {
    /// Whether the user wrote it. Known for the functions of a [`crate::Trace`].
    #[inline]
    pub fn is_own(&self) -> bool {
        self.origin == Origin::Own
    }
}

/// A Python file that the user did not write, with its path below the folder that it is imported from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LibraryFile<'a> {
    Standard(&'a str),
    Installed(&'a str),
}

impl<'a> LibraryFile<'a> {
    /// Tells by the folders of a path, each taken whole.
    pub fn of(file: &'a str) -> Option<Self> {
        if let Some(frozen) = file.strip_prefix("<frozen ") {
            return Some(Self::Standard(frozen.trim_end_matches('>')));
        }
        // From the innermost folder outwards, since a Python can lie inside a package.
        for (slash, _) in file.rmatch_indices(SEPARATORS) {
            let (above, below) = (&file[..slash], &file[slash + 1..]);
            let mut folders = above.rsplit(SEPARATORS);
            let folder = folders.next().unwrap_or_default();
            if holds_packages(folder) {
                return Some(Self::Installed(below));
            }
            if holds_standard_library(folder, folders.next().unwrap_or_default(), below) {
                return Some(Self::Standard(below));
            }
        }
        // A frozen application, such as PyInstaller's, keeps each path from its top module on.
        let top = top_module(file);
        let is_loader = top.starts_with("pyimod") || top.starts_with("pyi_rth");
        let is_frozen = is_loader || top == "PyInstaller" || STANDARD_MODULES.contains(top);
        (is_frozen && file.ends_with(".py")).then_some(Self::Standard(file))
    }

    pub fn path(self) -> &'a str {
        let (Self::Standard(path) | Self::Installed(path)) = self;
        path
    }

    /// The name that is imported.
    pub fn package(self) -> &'a str {
        top_module(self.path())
    }
}

/// Such as `psycopg/connection.py`, for a file of the standard library or of an installed package.
pub fn import_path(file: &str) -> Option<&str> {
    LibraryFile::of(file).map(LibraryFile::path)
}

fn top_module(path: &str) -> &str {
    path.split(['/', '\\', '.']).next().unwrap_or(path)
}

fn holds_packages(folder: &str) -> bool {
    matches!(folder, "site-packages" | "dist-packages")
        || folder.ends_with(".egg")
        || folder.ends_with(".whl")
}

fn holds_standard_library(folder: &str, parent: &str, below: &str) -> bool {
    let version = folder.strip_prefix("python3").map(|rest| rest.trim_end_matches(".zip"));
    let is_versioned = version.is_some_and(|version| {
        let digits = version.trim_end_matches('t');
        !digits.is_empty() && digits.bytes().all(|byte| byte == b'.' || byte.is_ascii_digit())
    });
    let is_on_unix = is_versioned && matches!(parent, "lib" | "lib64");
    // Any project may have a folder named Lib.
    let may_be = is_versioned || folder.eq_ignore_ascii_case("Lib") && folder != "lib";
    is_on_unix || may_be && STANDARD_MODULES.contains(top_module(below))
}

/// Gives each function of a trace its final [`Origin`].
#[derive(Clone, Debug, Default)]
pub struct OwnCode {
    /// What the user called their own, as patterns for a whole path.
    chosen: Vec<WildMatch>,
}

impl OwnCode {
    /// Each is a package, a folder or a file, whole or as the end of a path, and may hold `*` and
    /// `?`. If there are any, they alone are the user's code.
    pub fn new(chosen: &[String]) -> Self {
        let patterns = chosen.iter().flat_map(|name| {
            let path = name.replace('\\', "/");
            let path = path.trim_start_matches("./").trim_matches('/');
            let module = path.replace('.', "/");
            [
                format!("*/{path}"),
                format!("*/{path}/*"),
                format!("*/{module}.py"),
                format!("*/{module}/*"),
            ]
        });
        Self { chosen: patterns.map(|pattern| WildMatch::new(&pattern)).collect() }
    }

    /// Settles the functions from row `first` on.
    pub fn settle(&self, tables: &mut Tables, first: usize) {
        let Tables { functions, strings, .. } = tables;
        for function in &mut functions[first..] {
            if function.kind != FunctionKind::Python {
                continue;
            }
            let file = &*strings[function.file.index()];
            let is_own = match function.origin {
                _ if !self.chosen.is_empty() => self.is_chosen(file),
                Origin::Unknown => looks_own(file, &strings[function.name.index()]),
                known => known == Origin::Own,
            };
            function.origin = if is_own { Origin::Own } else { Origin::Library };
        }
    }

    fn is_chosen(&self, file: &str) -> bool {
        let path = format!("/{}", file.replace('\\', "/"));
        self.chosen.iter().any(|pattern| pattern.matches(&path))
    }
}

/// What the path and the name alone suggest.
pub(crate) fn looks_own(file: &str, function: &str) -> bool {
    if file.starts_with('<') {
        // What was typed at a prompt is the user's. The rest is made at run time by libraries.
        let prompts = ["<ipython", "<stdin", "<python-input"];
        return prompts.iter().any(|prompt| file.starts_with(prompt));
    }
    let mut parts = file.rsplit(SEPARATORS);
    let (name, folder) = (parts.next().unwrap_or_default(), parts.next());
    // A package's launcher has no function of its own.
    let is_launcher = folder == Some("bin") && !name.ends_with(".py") && function == "<module>";
    !file.is_empty() && !is_launcher && LibraryFile::of(file).is_none() && !is_ours(file)
}

/// This package is no part of the program, wherever it was put.
fn is_ours(file: &str) -> bool {
    let mut parts = file.rsplit(SEPARATORS).peekable();
    while let Some(part) = parts.next() {
        let is_module = part.starts_with('_') || part == "pytest_plugin.py";
        if is_module && parts.peek() == Some(&"stackloom") {
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folders_count_only_when_whole() {
        let own = [
            "/srv/ml-packages/job.py",
            "/srv/lib/python3-tools/job.py",
            "/srv/app/lib/json/views.py",
            r"C:\shop\Lib\orders.py",
            "shop/views.py",
            "<stdin>",
        ];
        let others = [
            "/usr/lib/python3.11/threading.py",
            "/usr/lib/python3/dist-packages/yaml/reader.py",
            "/venv/lib64/python3.14t/site-packages/psycopg/connection.py",
            r"C:\Python312\Lib\asyncio\events.py",
            "/src/cpython/Lib/queue.py",
            "concurrent/futures/thread.py",
            "PyInstaller/loader/pyimod02_importers.py",
            "/venv/bin/gunicorn",
            "/build/python/stackloom/_ranges.py",
            "<frozen importlib._bootstrap>",
            "<string>",
            "",
        ];
        assert_eq!(own.map(|file| looks_own(file, "<module>")), own.map(|_| true));
        assert_eq!(others.map(|file| looks_own(file, "<module>")), others.map(|_| false));
        assert!(looks_own("/home/a/bin/nightly", "load"));
    }

    #[test]
    fn a_library_is_named_by_its_package() {
        let file = LibraryFile::of("/v/lib/python3.12/site-packages/psycopg/connection.py");
        assert_eq!(file, Some(LibraryFile::Installed("psycopg/connection.py")));
        assert_eq!(file.map(LibraryFile::package), Some("psycopg"));
        let frozen = LibraryFile::of("<frozen importlib._bootstrap>");
        assert_eq!(frozen.map(LibraryFile::package), Some("importlib"));
    }

    #[test]
    fn the_user_names_packages_folders_and_files() {
        let file = "/v/site-packages/acme/billing/tax.py";
        let chooses = |name: &str| OwnCode::new(&[name.into()]).is_chosen(file);
        let right = ["acme", "acme.billing", "acme.billing.tax", "/v/", "billing/t*.py", file];
        assert_eq!(right.map(chooses), right.map(|_| true));
        assert_eq!(["acm", "ax.py", "billing.acme"].map(chooses), [false; 3]);
    }
}

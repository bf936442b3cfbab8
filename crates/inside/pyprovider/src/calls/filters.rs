//! `--include` and `--ignore`: each is a path, or the name of a package.

use std::ffi::CString;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use stackloom_provider::send::{Function, Listeners};

use crate::object::{Object, modules};
use crate::stack::lies_in;

#[derive(Default)]
pub struct Filters {
    include: Vec<Filter>,
    ignore: Vec<Filter>,
}

struct Filter {
    given: String,
    /// `given`, taken as a path from the folder that the user was in.
    absolute: String,
    /// For the user, such as `--include json`.
    label: String,
    has_matched: AtomicBool,
}

impl Filters {
    /// Each is a list of lists, which hold a filter as it was given and as an absolute path.
    pub fn new(include: &Object, ignore: &Object, are_flags: bool) -> Option<Self> {
        let filter = |kind: &str, pair: &Object| {
            let text_at = |index| Some(pair.items().nth(index)?.text()?.into_owned());
            let given = text_at(0)?;
            let label = match are_flags {
                true => format!("--{kind} {given}"),
                false => format!("{kind}({given:?})"),
            };
            Some(Filter { given, absolute: text_at(1)?, label, has_matched: false.into() })
        };
        Some(Self {
            include: include.items().map(|pair| filter("include", &pair)).collect::<Option<_>>()?,
            ignore: ignore.items().map(|pair| filter("ignore", &pair)).collect::<Option<_>>()?,
        })
    }

    pub fn announce(&self, listeners: Listeners) {
        for filter in self.include.iter().chain(&self.ignore) {
            listeners.filter(&filter.label, false);
        }
    }

    /// Also tells `listeners` of each filter's first match. No exception may be in flight.
    pub fn admit(&self, function: &Function, listeners: Listeners) -> bool {
        let any_matches = |filters: &[Filter], matches_path: fn(&str, &str) -> bool| {
            let matching = filters.iter().filter(|filter| filter.matches(function, matches_path));
            let tell = |filter: &&Filter| {
                if !filter.has_matched.swap(true, Relaxed) {
                    listeners.filter(&filter.label, true);
                }
            };
            matching.inspect(tell).count() > 0
        };
        let is_included = any_matches(&self.include, |file, prefix| file.starts_with(prefix));
        let is_ignored = any_matches(&self.ignore, lies_in);
        !is_ignored && (is_included || self.include.is_empty() || !function.is_python())
    }
}

impl Filter {
    fn matches(&self, function: &Function, matches_path: fn(&str, &str) -> bool) -> bool {
        let file = function.file();
        if !function.is_python() {
            return is_module_of(file, &self.given);
        }
        let frozen = file.strip_prefix("<frozen ").and_then(|rest| rest.strip_suffix('>'));
        matches_path(file, &self.given)
            || matches_path(file, &self.absolute)
            || frozen.is_some_and(|module| is_module_of(module, &self.given))
            || is_file_of(file, &self.given) == Some(true)
    }
}

fn is_module_of(module: &str, package: &str) -> bool {
    module.strip_prefix(package).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// A module is in `sys.modules` before any of its code runs, so the import system has already found
/// it, however it is installed. This runs no Python code, which a lazy module could observe.
fn is_file_of(file: &str, module: &str) -> Option<bool> {
    let module = modules()?.entry(&CString::new(module).ok()?)?;
    let Some(folders) = module.entry(c"__path__") else {
        return Some(module.entry(c"__file__")?.text()? == file);
    };
    // A namespace package keeps its list inside another object.
    let folders = folders.attribute(c"_path").unwrap_or(folders);
    let holds_file = |folder: &Object| Some(Path::new(file).starts_with(&*folder.text()?));
    Some(folders.items().any(|folder| holds_file(&folder) == Some(true)))
}

//! The names of code: files keep their base names, and lose every folder that is not public.

use std::sync::LazyLock;

use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_model::LibraryFile;

use super::labels::{Labels, Named};

pub const SEPARATORS: [char; 2] = ['/', '\\'];

/// Well-known packages, whose folders anybody can look up.
static PUBLIC_PACKAGES: LazyLock<FxHashSet<&str>> =
    LazyLock::new(|| include_str!("public_packages.txt").split_whitespace().collect());

/// Numbers the folders, so that two files of one name stay two.
#[derive(Default)]
pub struct Folders(FxHashMap<String, usize>);

impl Folders {
    pub fn path(&mut self, path: &str, labels: &mut Labels) -> String {
        let Some((folder, name)) = path.rsplit_once(SEPARATORS) else {
            return base_name(path, labels);
        };
        let top = match LibraryFile::of(path) {
            // Alone, a path counts as the standard library's only if it starts with one of its modules.
            Some(LibraryFile::Standard(below))
                if below != path && LibraryFile::of(below).is_some() =>
            {
                return below.into();
            }
            Some(file @ LibraryFile::Installed(below))
                if PUBLIC_PACKAGES.contains(file.package()) =>
            {
                return format!("site-packages/{below}");
            }
            Some(LibraryFile::Installed(_)) => "site-packages/",
            _ => "",
        };
        let next = self.0.len() + 1;
        let number = *self.0.entry(folder.into()).or_insert(next);
        format!("{top}dir{number}/{}", base_name(name, labels))
    }
}

/// A program can compile code under any name, so it is kept only if it looks like a file's, or like
/// `<frozen os>` or `[vdso]`.
pub fn base_name(path: &str, labels: &mut Labels) -> String {
    let name = path.rsplit(SEPARATORS).next().unwrap_or_default();
    let within = |open: &str, close: &str| name.strip_prefix(open)?.strip_suffix(close);
    let bare = within("<frozen ", ">").or(within("<", ">")).or(within("[", "]")).unwrap_or(name);
    let is_plain = bare.chars().all(|it| it.is_alphanumeric() || "._-+".contains(it));
    let is_cell = within("Cell In[", "]").is_some_and(|count| count.parse::<u32>().is_ok());
    match is_plain && !labels.has_private_word(name) || is_cell {
        true => name.into(),
        false => labels.label(Named::File, name).into(),
    }
}

/// A function's name is kept, but JIT compilers and probes put paths into theirs. This cuts from the
/// start of the first path to the last separator, since a folder's name may hold spaces.
pub fn without_folders(symbol: &str) -> String {
    let mut separators = symbol
        .match_indices(SEPARATORS)
        .map(|(at, _)| at)
        .filter(|&at| !symbol[..at].ends_with("::operator") && symbol[..at] != *"operator");
    let Some(first) = separators.next() else { return symbol.into() };
    let (before, last) = (&symbol[..first], separators.next_back().unwrap_or(first));
    let kept = match before.ends_with(' ') {
        true => before,
        false => before.trim_end_matches(|character| !":(<[=\"',;".contains(character)),
    };
    if kept.len() == last { symbol.into() } else { [kept, &symbol[last + 1..]].concat() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbols_lose_their_folders() {
        for (symbol, expected) in [
            ("py::load:/home/ada/app.py", "py::load:app.py"),
            ("py::load:My Clients/acme/app.py", "py::load:app.py"),
            ("JS:*load /srv/shop/app.js:3", "JS:*load app.js:3"),
            (r"probe:C:\Users\Ada Byron\a.dll", "probe:C:a.dll"),
            ("git.acme.example/billing.(*Run).Close", "billing.(*Run).Close"),
            ("std::operator/(A, B)", "std::operator/(A, B)"),
            ("a / b", "a / b"),
        ] {
            assert_eq!(without_folders(symbol), expected);
        }
    }

    #[test]
    fn folders_are_numbered_unless_they_are_public() {
        let (mut folders, mut labels) = (Folders::default(), Labels::default());
        for (path, expected) in [
            ("/srv/orders/utils.py", "dir1/utils.py"),
            ("/srv/users/utils.py", "dir2/utils.py"),
            ("/srv/orders/__init__.py", "dir1/__init__.py"),
            ("/home/ada/lib/python3.12/asyncio/events.py", "asyncio/events.py"),
            ("/opt/lib/python3.12/acme/events.py", "dir3/events.py"),
            ("email/acme/send.py", "dir4/send.py"),
            ("/venv/site-packages/django/db/utils.py", "site-packages/django/db/utils.py"),
            ("/venv/site-packages/acme/db/utils.py", "site-packages/dir5/utils.py"),
            ("<frozen importlib._bootstrap>", "<frozen importlib._bootstrap>"),
            ("<template for bob@acme.example>", "[file 1]"),
        ] {
            assert_eq!(folders.path(path, &mut labels), expected);
        }
    }
}

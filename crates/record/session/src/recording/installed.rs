//! Finds how the recorded Python files were installed, while they are at hand.
//!
//! A path alone misleads in two ways. An application can be installed into `site-packages` from
//! its own folder, and `pip install --target` puts libraries anywhere. Each distribution's
//! `.dist-info` folder tells both. The files belong to the traced program, so reading is bounded.

use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_model::{Batch, FunctionKind, Interner, LibraryFile, Origin};

const MAX_FILE_BYTES: u64 = 8 << 20;
const MAX_FOLDER_ENTRIES: usize = 8192;
/// Past this many folders or files, what is known is forgotten.
const MAX_REMEMBERED: usize = 16 << 10;
const MAX_ROOTS: usize = 64;
/// More wheels than this from local files are a cache of libraries, not the application.
const MAX_OWN_WHEELS: usize = 2;

#[derive(Default)]
pub struct Installations {
    /// The root folders of recorded processes, by mount namespace.
    roots: FxHashMap<PathBuf, PathBuf>,
    files: FxHashMap<Box<str>, Origin>,
    /// By folder: the files that its distributions list, where their paths would mislead.
    listed: FxHashMap<PathBuf, FxHashMap<PathBuf, Origin>>,
}

impl Installations {
    /// Gives the batch's new functions their origin, where the files tell it.
    pub fn label(&mut self, batch: &mut Batch, names: &Interner) {
        let pids: FxHashSet<u32> = batch.definitions.threads.iter().map(|row| row.pid).collect();
        pids.into_iter().for_each(|pid| self.meet_process(pid));
        if self.files.len().max(self.listed.len()) > MAX_REMEMBERED {
            self.files.clear();
            self.listed.clear();
        }
        for function in &mut batch.definitions.functions {
            if function.kind != FunctionKind::Python {
                continue;
            }
            let file = &*names[function.file];
            function.origin = self.files.get(file).copied().unwrap_or_else(|| {
                let origin = self.origin(file).unwrap_or_default();
                self.files.insert(file.into(), origin);
                origin
            });
        }
    }

    /// A process in a container sees other files than the recorder does.
    fn meet_process(&mut self, pid: u32) {
        let namespace = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
        let Some(theirs) = namespace(&pid.to_string()) else { return };
        if self.roots.get(&theirs).is_some_and(|root| root.exists())
            || namespace("self").as_ref() == Some(&theirs)
        {
            return;
        }
        self.roots.retain(|_, root| root.exists());
        if self.roots.len() < MAX_ROOTS {
            self.roots.insert(theirs, format!("/proc/{pid}/root").into());
        }
    }

    fn origin(&mut self, file: &str) -> Option<Origin> {
        let library = LibraryFile::of(file);
        if !Path::new(file).is_absolute() || matches!(library, Some(LibraryFile::Standard(_))) {
            return None;
        }
        let inside = self.roots.values().map(|root| root.join(file.trim_start_matches('/')));
        let path = inside.chain([file.into()]).find(|path| path.is_file())?;
        if path.extension().is_none() {
            return Some(script_origin(&read(&path)?));
        }
        let depth = Path::new(library.map_or(file, LibraryFile::path)).components();
        let depth = depth.filter(|part| matches!(part, Component::Normal(_))).count();
        // The path of a file in site-packages says which folder to ask.
        let first = if library.is_some() { depth } else { 1 };
        path.ancestors().take(depth + 1).skip(first).find_map(|folder| {
            let listed = self.listed.entry(folder.into());
            let listed = listed.or_insert_with(|| listed_files(folder, library.is_some()));
            listed.get(path.strip_prefix(folder).ok()?).copied()
        })
    }
}

/// Installers write launchers that import one function and exit with its result.
fn script_origin(source: &str) -> Origin {
    let is_launcher = source.contains("sys.exit(") && source.contains("sys.argv[0] =");
    if is_launcher { Origin::Library } else { Origin::Own }
}

#[derive(Clone, Copy, PartialEq)]
enum InstalledFrom {
    Index,
    LocalFolder,
    LocalWheel,
}

fn listed_files(folder: &Path, only_own: bool) -> FxHashMap<PathBuf, Origin> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let distributions: Vec<_> = entries
        .take(MAX_FOLDER_ENTRIES)
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "dist-info"))
        .map(|path| (installed_from(&path).unwrap_or(InstalledFrom::Index), path))
        .collect();
    let wheels = distributions.iter().filter(|(from, _)| *from == InstalledFrom::LocalWheel);
    let are_wheels_own = wheels.count() <= MAX_OWN_WHEELS;

    let mut files = FxHashMap::default();
    for (from, distribution) in distributions {
        let origin = match from {
            InstalledFrom::LocalFolder => Origin::Own,
            InstalledFrom::LocalWheel if are_wheels_own => Origin::Own,
            _ if only_own => continue,
            _ => Origin::Library,
        };
        let record = read(&distribution.join("RECORD")).unwrap_or_default();
        let paths = record.lines().filter_map(|line| line.split(',').next());
        let sources = paths.filter(|path| path.ends_with(".py") && !path.starts_with("stackloom/"));
        files.extend(sources.map(|path| (path.into(), origin)));
    }
    files
}

/// Reads `direct_url.json`, which PEP 610 has installers leave for all that came from no index.
fn installed_from(distribution: &Path) -> Option<InstalledFrom> {
    let direct: serde_json::Value =
        serde_json::from_str(&read(&distribution.join("direct_url.json"))?).ok()?;
    // Other package managers' builds keep the file, with the folder of their build machine.
    let installer = read(&distribution.join("INSTALLER"))?;
    let is_by_user = ["pip", "uv", "Poetry", "pdm"].iter().any(|name| installer.starts_with(name));
    if !is_by_user || !direct["url"].as_str()?.starts_with("file:") {
        return None;
    }
    let is_archive = direct.get("archive_info").is_some();
    Some(if is_archive { InstalledFrom::LocalWheel } else { InstalledFrom::LocalFolder })
}

fn read(path: &Path) -> Option<String> {
    // Opening a pipe or a device could wait for ever, or act on it.
    if !path.is_file() {
        return None;
    }
    let mut options = File::options();
    #[cfg(target_os = "linux")]
    std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_NONBLOCK);
    std::io::read_to_string(options.read(true).open(path).ok()?.take(MAX_FILE_BYTES)).ok()
}

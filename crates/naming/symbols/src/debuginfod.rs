//! Fetches debug files by build id from the servers in `DEBUGINFOD_URLS`.
//!
//! The cache is laid out as that of elfutils, so gdb, perf and stackloom share their downloads.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use crate::curl::{cache_home, curl, is_web_address};
use crate::{Binary, hex};

/// An empty file in the cache says that no server had the file, for this long.
const MISS_LIFE: Duration = Duration::from_secs(600);
/// curl's status for an HTTP error, which shows that the server is there.
const HTTP_ERROR: i32 = 22;

/// The servers that did not answer, and are not asked again. Holding the lock also keeps to one
/// download at a time.
static UNREACHABLE: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// The debug file of one binary.
pub(crate) struct Request {
    urls: Vec<String>,
    build_id: Vec<u8>,
    folder: PathBuf,
}

impl Request {
    /// `None` unless the user has named a server.
    pub fn new(build_id: &[u8]) -> Option<Self> {
        let urls = std::env::var("DEBUGINFOD_URLS").ok()?;
        let urls = urls.split_whitespace().filter(|url| is_web_address(url));
        let urls: Vec<String> = urls.map(|url| url.trim_end_matches('/').into()).collect();
        let cache = std::env::var_os("DEBUGINFOD_CACHE_PATH").map(PathBuf::from);
        let folder =
            cache.or_else(|| Some(cache_home()?.join("debuginfod_client")))?.join(hex(build_id));
        let is_possible = !urls.is_empty() && !build_id.is_empty();
        is_possible.then(|| Self { urls, build_id: build_id.into(), folder })
    }

    pub fn cached(&self) -> Option<Binary> {
        self.open(self.path().is_file().then(|| File::open(self.path()).ok())??)
    }

    pub fn was_missed(&self) -> bool {
        let empty = fs::metadata(self.path()).ok().filter(|file| file.len() == 0);
        empty
            .and_then(|file| file.modified().ok()?.elapsed().ok())
            .is_some_and(|age| age < MISS_LIFE)
    }

    pub fn download(&self) -> Option<Binary> {
        let mut unreachable = UNREACHABLE.lock().unwrap_or_else(PoisonError::into_inner);
        let mut misses = 0;
        for url in &self.urls {
            if unreachable.contains(url) {
                continue;
            }
            let (file, status) = self.fetch(url).ok()?;
            if let Some(binary) = self.open(file.try_clone().ok()?) {
                let _ = self.keep(file);
                return Some(binary);
            }
            match status {
                Some(0 | HTTP_ERROR) => misses += 1,
                _ => unreachable.push(url.clone()),
            }
        }
        if misses == self.urls.len() {
            let _ = File::create(self.path());
        }
        None
    }

    /// Through a pipe into a file that has no name, so that nothing stays behind if we exit first.
    fn fetch(&self, url: &str) -> io::Result<(File, Option<i32>)> {
        fs::create_dir_all(&self.folder)?;
        let mut file = tempfile::tempfile_in(&self.folder)?;
        let address = format!("{url}/buildid/{}/debuginfo", hex(&self.build_id));
        let mut command = curl();
        command.args(["--fail", &address]).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn()?;
        let copied = child.stdout.take().map_or(Ok(0), |mut body| io::copy(&mut body, &mut file));
        let status = child.wait().ok().and_then(|status| status.code());
        copied.map(|_| (file, status))
    }

    fn keep(&self, mut file: File) -> io::Result<()> {
        let mut copy = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.rewind()?;
        io::copy(&mut file, &mut copy)?;
        copy.persist(self.path())?;
        Ok(())
    }

    /// The section headers come last, so a file that was cut short is not taken.
    fn open(&self, file: File) -> Option<Binary> {
        Binary::open(file).filter(|binary| binary.build_id() == self.build_id && binary.has_names())
    }

    fn path(&self) -> PathBuf {
        self.folder.join("debuginfo")
    }
}

//! Finds the separate files that hold a binary's symbols and DWARF.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::background::Background;
use crate::debuginfod::Request;
use crate::{Binary, Files, hex};

const DEBUG_ROOT: &str = "/usr/lib/debug";

/// The files of one process.
#[derive(Clone, Copy)]
pub(crate) struct ProcessFiles<'a> {
    pub files: &'a dyn Files,
    pub pid: u32,
}

impl ProcessFiles<'_> {
    pub fn debug_file(&self, path: &Path) -> Option<Binary> {
        self.files.debug_file(self.pid, path)
    }

    /// The file in which `dwz` put what `holder` shares with other debug files.
    pub fn supplement(&self, holder: &Binary) -> Option<Binary> {
        let (path, build_id) = holder.supplement_link()?;
        let paths = [build_id_path(&build_id)?, path.into()];
        let mut found = paths.iter().filter_map(|path| self.debug_file(path));
        found.find(|file| file.build_id() == build_id)
    }
}

/// One binary's debug file, which is on this machine or on a server.
#[derive(Default)]
pub(crate) struct DebugFile {
    local: OnceCell<Option<Arc<Binary>>>,
    download: Option<Background<Arc<Binary>>>,
}

impl DebugFile {
    /// Asks no server.
    pub fn at_hand(&self, binary: &Binary, path: &str, files: ProcessFiles) -> Option<Arc<Binary>> {
        let cached = || Request::new(binary.build_id())?.cached();
        let find = || installed(binary, path, files).or_else(cached).map(Arc::new);
        let local = self.local.get_or_init(find).as_ref();
        local.or_else(|| self.download.as_ref()?.result()).cloned()
    }

    /// Says whether the file has just come. A running recording learns of that by [`Self::poll`].
    pub fn ask_server(&mut self, binary: &Binary, files: ProcessFiles) -> bool {
        if self.download.is_some() || self.local.get().is_some_and(Option::is_some) {
            return false;
        }
        let download = match Request::new(binary.build_id()).filter(|it| !it.was_missed()) {
            Some(request) => {
                Background::start(files.files.is_live(), move || request.download().map(Arc::new))
            }
            None => Background::Done(None),
        };
        self.download.insert(download).result().is_some()
    }

    #[inline]
    pub fn poll(&mut self) -> bool {
        self.download.as_mut().is_some_and(Background::poll)
    }
}

fn installed(binary: &Binary, path: &str, files: ProcessFiles) -> Option<Binary> {
    let build_id = binary.build_id();
    let link = binary.debug_link();
    let mut paths = Vec::from_iter(build_id_path(build_id));
    if let Some((name, _)) = link.as_ref().filter(|link| !link.0.contains('/')) {
        let folder = Path::new(path).parent()?;
        let mirror = PathBuf::from(format!("{DEBUG_ROOT}{}", folder.display()));
        paths.extend([folder.join(".debug"), mirror, folder.into()].map(|at| at.join(name)));
    }
    paths.iter().filter_map(|path| files.debug_file(path)).find(|file| {
        let matches = match build_id {
            [] => file.crc32() == link.as_ref().map(|link| link.1),
            _ => file.build_id() == build_id,
        };
        matches && file.has_names()
    })
}

fn build_id_path(build_id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = build_id.split_first()?;
    Some(format!("{DEBUG_ROOT}/.build-id/{first:02x}/{}.debug", hex(rest)).into())
}

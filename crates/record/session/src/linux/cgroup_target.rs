//! Finds the folder of the cgroup that a user names, by its path or by its container.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use stackloom_linux::cgroup_processes;
use stackloom_model::ProcessLabels;

use super::monitor::{Cgroups, cgroup_listings};
use crate::Cgroup;

impl Cgroup {
    /// `path` is a group's folder, or its name as `/proc/PID/cgroup` and `stackloom info` give it.
    pub fn at(path: &Path) -> Result<Self> {
        let named = Cgroups::mounted().folders(&Path::new("/").join(path));
        let mut folders = [std::path::absolute(path)?]
            .into_iter()
            .chain(named)
            .filter(|folder| folder.join("cgroup.procs").is_file());
        let first = folders.clone().next();
        // Under version 1 a group of that name can stand empty in some hierarchies.
        let folder = folders.find(|folder| !cgroup_processes(folder).is_empty()).or(first);
        let folder = folder.with_context(|| {
            format!(
                "there is no cgroup {}\n\
                 Give its folder under /sys/fs/cgroup, or its name as /proc/PID/cgroup has it.",
                path.display()
            )
        })?;
        Ok(Self { folder, container: None })
    }

    /// `id` is the start of a running container's id.
    pub fn of_container(id: &str) -> Result<Self> {
        ensure!(
            !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit()),
            "{id:?} is no container's id\nGive the id, as `docker ps` or `podman ps` shows it."
        );
        let container_of =
            |path: &Path| ProcessLabels::of_cgroup(&path.to_string_lossy()).container_id;
        let cgroups = Cgroups::mounted();
        let mut found = BTreeMap::<String, Option<PathBuf>>::new();
        for (pid, path) in cgroup_listings() {
            let container = container_of(&path);
            if !container.starts_with(id) {
                continue;
            }
            // A container can have groups of its own below the one that is named for it.
            let top = path.ancestors().take_while(|group| container_of(group) == container).last();
            let mut folders = cgroups.folders(top.unwrap_or(&path)).into_iter();
            let known = found.entry(container).or_default();
            if known.is_none() {
                *known = folders.find(|folder| cgroup_processes(folder).contains(&pid));
            }
        }
        ensure!(
            found.len() < 2,
            "{} containers' ids begin with {id}; give more of it",
            found.len()
        );
        match found.pop_first() {
            Some((id, Some(folder))) => Ok(Self { folder, container: Some(id) }),
            Some(_) => bail!(
                "the cgroup of container {id} is not mounted here\n\
                 Run this on the host, or in a container with --cgroupns=host."
            ),
            None => bail!("no running container's id begins with {id}"),
        }
    }
}

impl stackloom_provider::Group for Cgroup {
    fn processes(&self) -> Vec<u32> {
        cgroup_processes(&self.folder)
    }
}

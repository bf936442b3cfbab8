//! How the command finds the Python package that came with it, and the user's interpreter.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

/// The folder of the `stackloom` package that belongs to the running command.
pub struct Installation {
    pub package: PathBuf,
    command: PathBuf,
}

impl Installation {
    /// Looks beside the command, as `cargo build` lays it out, and then where installers put a
    /// wheel's modules.
    pub fn find() -> Result<Self> {
        let command = env::current_exe().context("cannot tell where this command lies")?;
        let bin = command.parent().unwrap_or(&command);
        let prefix = bin.parent().unwrap_or(bin);
        let versions = ["lib", "lib64"]
            .iter()
            .filter_map(|lib| prefix.join(lib).read_dir().ok())
            .flat_map(|entries| entries.flatten())
            .filter(|entry| entry.file_name().to_string_lossy().starts_with("python"))
            .map(|entry| entry.path());
        let sites = versions
            .chain([prefix.join("Lib"), prefix.into()])
            .flat_map(|folder| ["site-packages", "dist-packages"].map(|site| folder.join(site)));
        let release = format!("stackloom-{}.dist-info", env!("CARGO_PKG_VERSION"));
        let installed = sites.chain([prefix.into()]).filter(|site| site.join(&release).is_dir());
        let package = std::iter::once(bin.join("python"))
            .chain(installed)
            .map(|site| site.join("stackloom"))
            .find(|package| package.join("__init__.py").exists())
            .with_context(|| {
                format!(
                    "cannot find the Python package that belongs to {}\n\
                     Install stackloom with pip, or in a checkout run python/develop.sh.",
                    command.display()
                )
            })?;
        Ok(Self { package, command })
    }

    /// The user's own interpreter: `STACKLOOM_PYTHON`, the active virtual environment's, that of
    /// the environment which holds the command, or the one on `PATH`.
    pub fn interpreter(&self) -> PathBuf {
        let (inside, bare) = match cfg!(windows) {
            true => ("Scripts/python.exe", "python"),
            false => ("bin/python3", "python3"),
        };
        let active = env::var_os("VIRTUAL_ENV").map(PathBuf::from);
        let own = self.command.ancestors().nth(2).map(Path::to_owned);
        let environment = [active, own]
            .into_iter()
            .flatten()
            .find(|folder| folder.join("pyvenv.cfg").exists() && folder.join(inside).exists());
        env::var_os("STACKLOOM_PYTHON")
            .map(PathBuf::from)
            .or(environment.map(|folder| folder.join(inside)))
            .unwrap_or(bare.into())
    }

    /// Calls `main()` of one of the package's modules in the user's interpreter, which need not
    /// have stackloom installed. Arguments added to the command become `sys.argv[1:]`.
    pub fn python_command(&self, module: &str) -> Command {
        let mut python = Command::new(self.interpreter());
        python.arg(self.package.join("_bootstrap").join("run.py")).arg(module);
        python
    }
}

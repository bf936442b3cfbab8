//! The subcommands. Each module has an `Args`, whose doc comment is its help, and a `run`.

use std::process::ExitCode;

macro_rules! commands {
    ($($(#[$attribute:meta])* $variant:ident => $module:ident,)*) => {
        #[derive(clap::Subcommand)]
        pub enum Command {
            $($(#[$attribute])* $variant($module::Args),)*
        }

        impl Command {
            pub fn run(self) -> anyhow::Result<ExitCode> {
                match self {
                    $(Self::$variant(args) => $module::run(args),)*
                }
            }
        }
    };
}

mod completions;
mod events;
mod export;
mod info;

commands! {
    Info => info,
    Events => events,
    Export => export,
    Completions => completions,
}

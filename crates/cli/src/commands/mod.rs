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

mod cancel;
mod completions;
mod diff;
mod disable;
mod doctor;
mod dump;
mod enable;
mod events;
mod export;
mod info;
mod mark;
#[cfg(target_os = "linux")]
mod present_functions;
mod profiles;
mod record;
mod recorder;
mod report;
mod script;
mod snapshot;
mod start;
mod status;
mod stop;
mod top;
mod view;
mod why;

commands! {
    Record => record,
    Info => info,
    Events => events,
    Report => report,
    Why => why,
    Diff => diff,
    Script => script,
    Export => export,
    View => view,
    Top => top,
    Start => start,
    Status => status,
    Enable => enable,
    Disable => disable,
    Mark => mark,
    Snapshot => snapshot,
    Stop => stop,
    Cancel => cancel,
    Dump => dump,
    Profiles => profiles,
    Doctor => doctor,
    Recorder => recorder,
    #[cfg(target_os = "linux")]
    PresentFunctions => present_functions,
    Completions => completions,
}

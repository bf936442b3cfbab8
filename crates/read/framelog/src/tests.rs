use stackloom_model::{Fate, Present};

use super::*;
use crate::cells::{millionths, number};

const LOG: &str = "\
Application,ProcessID,SwapChainAddress,Dropped,TimeInSeconds,msBetweenPresents,msUntilDisplayed
game.exe,7,0x10,0,1.016500,16.500,4.250
game.exe,7,0x10,1,2.250750,1234.250,0.000
game.exe,7,0x10,0,2.260750,10.000,3.000
";

fn read(text: &[u8]) -> Result<Vec<(Nanos, Present)>> {
    let (mut log, mut batch) = (FrameLog::open(text, "")?, Batch::default());
    log.read(&mut batch)?;
    Ok(batch
        .events
        .iter()
        .map(|event| (event.time, Present::decode(batch.payload(event))))
        .collect())
}

#[test]
fn what_spreadsheets_save_reads_the_same() {
    let clean = read(LOG.as_bytes()).unwrap();
    assert_eq!(clean[1].0, 2_250_750_000);
    assert_eq!((clean[1].1.since_previous, clean[1].1.fate), (Some(1_234_250_000), Fate::Dropped));

    let german = LOG.replace(',', ";").replace('.', ",").replace("1234", "1.234");
    let quoted = LOG.lines().map(|line| format!("\"{}\"\r\n", line.replace(',', "\",\"")));
    let (heading, rows) = LOG.split_once('\n').unwrap();
    let utf16 = format!("\u{feff}{}", LOG.replace(',', "\t"));
    for variant in [
        format!("sep=;\n{german}").into_bytes(),
        quoted.collect::<String>().replace("1234", "1,234").into_bytes(),
        format!("\u{feff}My run,,\n,,\n{}", LOG.to_uppercase().replace('\n', ",,\r,,\r"))
            .into_bytes(),
        format!("{heading}\n{}\n{heading}", rows.lines().rev().collect::<Vec<_>>().join("\n"))
            .into_bytes(),
        german
            .replace("4,250\n", "4.2500\n")
            .replace("0,000\n", "0\n")
            .replace("3,000", "3")
            .into_bytes(),
        LOG.replace("1234.250", "1.23425E+03").replace(',', " , ").into_bytes(),
        utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ] {
        assert!(is_frame_log(&variant));
        assert_eq!(read(&variant).unwrap(), clean, "{}", String::from_utf8_lossy(&variant));
    }
}

#[test]
fn a_counter_has_the_rate_that_the_frame_times_show() {
    let log = |stamp: fn(u64) -> String| {
        let rows = (0..9).map(|row| format!("game.exe,{},7.5,2.5\n", stamp(row)));
        let text = format!("Application,CPUStartQPC,CPUBusy,CPUWait\n{}", rows.collect::<String>());
        let times: Vec<_> = read(text.as_bytes()).unwrap().iter().map(|row| row.0).collect();
        assert!(times.windows(2).all(|pair| pair[1] - pair[0] == 10_000_000), "{times:?}");
    };
    log(|row| (1_857_900_000_000 + row * 100_000).to_string());
    log(|row| (1_857_900_000_000 + row * 35_000).to_string());
    log(|_| "1.8579E+12".into());
}

#[test]
fn the_fast_way_to_a_number_agrees_with_the_general_one() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..100_000 {
        let cell: Vec<_> =
            (0..random.usize(..16)).map(|_| b"00123456789..-:/e"[random.usize(..17)]).collect();
        match (millionths(&cell, b'.'), number(&cell, b'.')) {
            (Ok(Some(fast)), Ok(Some(general))) => {
                assert!((fast as f64 - general * 1e6).abs() <= 0.51 + general.abs() * 1e-9);
            }
            (Err(_), Ok(Some(general))) => assert!(general.abs() >= 1e12),
            (fast, general) => assert_eq!(fast.is_ok(), general.is_ok()),
        }
    }
}

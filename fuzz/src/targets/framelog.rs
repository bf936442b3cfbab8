//! The text of a frame log.

use stackloom_framelog::{FrameLog, is_frame_log};
use stackloom_model::{Batch, Replay, Source};

use crate::consumers::consume;
use crate::input::settings;

const UTF_16: u8 = 16;

const LOGS: [&str; 5] = [
    "Application,ProcessID,SwapChainAddress,Runtime,SyncInterval,PresentFlags,AllowsTearing,\
     PresentMode,Dropped,TimeInSeconds,msBetweenPresents,msBetweenDisplayChange,msInPresentAPI,\
     msUntilRenderComplete,msUntilDisplayed,msUntilRenderStart,msGPUActive,msSinceInput,QPCTime\n\
     a.exe,7,0x10,DXGI,1,0,1,Composed: Flip,0,1.0165,16.5,16.6,0.2,3,4.25,-1,2,9,10165000\n\
     a.exe,7,0x10,DXGI,1,0,0,Other,1,2.25075,1234.25,0,0.2,3,0,1,2,0,22507500\n\
     a.exe,7,0x10,D3D9,0,8,0,Other,0,2.26075,10,1243,0.2,3,3,1,2,0,22607500\n",
    "Application,ProcessID,FrameType,CPUStartQPC,FrameTime,CPUBusy,CPUWait,GPULatency,GPUTime,\
     GPUBusy,GPUWait,VideoBusy,DisplayLatency,DisplayedTime,AnimationError,\
     AllInputToPhotonLatency,ClickToPhotonLatency\n\
     b.exe,8,Application,1857900000000,10,7.5,2.5,1,5,4,1,0,20,10,-0.5,30,NA\n\
     b.exe,8,AMD AFMF,1857900100000,10,7.5,2.5,1,5,4,1,0,NA,NA,NA,NA,31\n\
     b.exe,8,Application,1857900200000,90,87.5,2.5,1,5,4,1,0,99,10,1E+01,NA,NA\n",
    "os,cpu\nLinux,x\nfps,frametime,cpu_load,elapsed\n60,16.6,1,16600000\n30,33.3,1,49900000\n",
    "\u{feff}//GPU=one;two\r\nApplication;CPUStartTime;MsBetweenPresents\r\n\
     \"c;d\";1.234,5;16,5\r\n\"c;d\";1.251,0;16,5\r\n",
    "Application\tTimeInSeconds\tMsBetweenPresents\ne\t1.5E+00\t500\ne\t2.0\t500\n",
];

pub fn seeds() -> Vec<Vec<u8>> {
    let forms = [[2, 0], [14, UTF_16]];
    LOGS.iter().flat_map(|log| forms.map(|form| [&form, log.as_bytes()].concat())).collect()
}

pub fn run(input: &[u8]) -> usize {
    let ([choice, form], mut text) = settings(input);
    let wide: Vec<u8>;
    if form == UTF_16 {
        let marked = format!("\u{feff}{}", String::from_utf8_lossy(text));
        wide = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        text = &wide;
    }
    is_frame_log(text);
    consume(choice, |_| {
        let (mut log, mut batch) = (FrameLog::open(text, "")?, Batch::default());
        log.read(&mut batch)?;
        assert!(batch.events.is_sorted_by_key(|event| event.time));
        Ok(Box::new(Replay::new(log.header().clone(), vec![batch])))
    })
}

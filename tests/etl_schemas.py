"""Windows' own descriptions of the graphics events, as a merged file or a live session has them.

The fields of DxgKrnl, Win32k and Dwm-Core are those of the headers that PresentMon generated from
Windows' manifests, except where a comment says otherwise. Tails that nothing reads are left out.
"""

import struct

import etl_writer as etl
from etl_graphics import D3D9, DWM, DXGI, DXGK, INTEL, WIN32K

EVENT_METADATA = "bbccf6c1-6cd1-48c4-80ff-839482e37671"
# TDH's number for each type, and its size.
TYPES = {"u8": (4, 1), "i32": (7, 4), "u32": (8, 4), "i64": (9, 8), "u64": (10, 8)}
TYPES |= {"bool": (13, 4), "ptr": (16, 8)}
IS_STRUCT, COUNT_IS_A_FIELD, HAS_FIXED_COUNT = 0x1, 0x4, 0x20

RECTANGLES = " ".join(
    f"{rectangle}Rect_{side}:i32"
    for rectangle in ("Src", "Dst", "Clip")
    for side in ("left", "right", "top", "bottom")
)
FLIP_TARGET = """FlipToDriverAllocation:ptr FlipToPhysicalAddress:u64 FlipToSegmentId:u32
    FlipPresentId:u32 FlipPhysicalAdapterMask:u32"""

# By provider, ids and version. `name:type[count]` is an array, and `luid` a struct of two halves.
LAYOUTS = {
    (DXGI, (42, 55), 0): "pIDXGISwapChain:ptr Flags:u32 SyncInterval:i32",
    (DXGI, (43, 56), 0): "Result:u32",
    (D3D9, (1,), 0): "pSwapchain:ptr Flags:u32",
    (D3D9, (2,), 0): "Result:u32",
    (DXGK, (166,), 0): """hwnd:ptr pDmaBuffer:ptr PresentHistoryToken:u64 hSourceAllocation:ptr
        hDestAllocation:ptr bSubmit:bool bRedirectedPresent:bool Flags:u32""",
    (DXGK, (168,), 0): """pDmaBuffer:ptr VidPnSourceId:u32 FlipToAllocation:ptr FlipInterval:u32
        FlipWithNoWait:bool MMIOFlip:bool""",
    (DXGK, (252,), 0): "VidPnSourceId:u32 LayerIndex:u32 Enabled:bool hAllocation:ptr Flags:u32",
    (DXGK, (273, 382), 0): """pDxgAdapter:ptr PlaneCount:u32 ScannedPhysicalAddress:u64[PlaneCount]
        VidPnSourceId:u32 FrameNumber:u32 FlipEntryCount:u32
        FlipSubmitSequence:u64[FlipEntryCount]""",
    (DXGK, (116,), 0): f"""pDxgAdapter:ptr VidPnSourceId:u32 FlipSubmitSequence:u32 {FLIP_TARGET}
        Flags:u32""",
    (DXGK, (259,), 3): f"""pDxgAdapter:ptr VidPnSourceId:u32 LayerIndex:u32 FlipSubmitSequence:u64
        {FLIP_TARGET} {RECTANGLES} ColorSpace:u32 FlipEntryStatusAfterFlip:u32 Enabled:bool""",
    (DXGK, (184,), 0): "hContext:u32 hWindow:ptr VidPnSourceId:u32 Flags:u32 ReturnStatus:u32",
    (DXGK, (171, 172, 215), 0): "hAdapter:ptr Token:ptr Model:u32 TokenSize:u32 TokenData:u64",
    (DXGK, (178,), 0): """hContext:ptr PacketType:u32 SubmitSequence:u32 DmaBufferSize:u64
        AllocationListSize:u32 PatchLocationListSize:u32 bPresent:bool hDmaBuffer:ptr""",
    (DXGK, (180,), 0): "hContext:ptr PacketType:u32 SubmitSequence:u32 bPreempted:bool",
    (DXGK, (244,), 0): "hContext:ptr SubmitSequence:u32 Flags:u32 hSyncObject:ptr FenceValue:u64",
    (DXGK, (17,), 0): """pDxgAdapter:ptr VidPnTargetId:u32 ScannedPhysicalAddress:u64
        VidPnSourceId:u32 FrameNumber:u32 FrameQPCTime:i64 hFlipDevice:ptr FlipType:u32
        FlipFenceId:u64""",
    (WIN32K, (201,), 0): """pToken:ptr pCompositionSurfaceObject:ptr SwapChainIndex:u32
        PresentCount:u64 CompositionSurfaceLuid:u64 BindId:u64""",
    (WIN32K, (301,), 0): """pCompositionSurfaceObject:ptr SwapChainIndex:u32 PresentCount:u32
        FenceValue:u64 NewState:u32 IndependentFlip:bool SkipIndependentFlip:bool
        CompositionSurfaceLuid:u64 BindId:u64""",
    (DWM, (15,), 0): "tCurrent:u64 tPresent:u64 cRefreshCurrent:u64 cRefreshPresent:u64",
    (DWM, (64,), 0): "hr:u32 cTokenCount:u32",
    (DWM, (196,), 0): "luidSurface:luid[1] bindId:u64 PresentCount:u64 fenceValue:u64",
    (INTEL, (1,), 0): "FrameId:u32 FrameType:u8",
    (INTEL, (2,), 0): "VidPnSourceId:u32 LayerIndex:u32 PresentId:u64 FrameType:u8",
    # The headers have no structs for these, so they follow a parser made from the same manifests.
    (DXGK, (27, 29), 0): "hProcessId:ptr pDxgAdapter:ptr ClientType:u32 hDevice:ptr",
    (DXGK, (30, 31, 32), 0): """hDevice:ptr NodeOrdinal:u32 EngineAffinity:u32 DmaBufferSize:u32
        DmaBufferSegmentSet:u32 DmaBufferPrivateDataSize:u32 AllocationListSize:u32
        PatchLocationListSize:u32 Flags:u32 hContext:ptr ContextHandle:ptr""",
    (DXGK, (175,), 0): """hContext:ptr hQueuePacketContext:ptr PacketType:u32 uliSubmissionId:u64
        ulQueueSubmitSequence:u32 pDmaBuffer:ptr""",
    (DXGK, (177,), 0): "hContext:ptr PacketType:u32 uliCompletionId:u64 ulQueueSubmitSequence:u32",
    (WIN32K, (225,), 0): "Hwnd:ptr XformQPCTime:u64 XformUpdated:u32",
    # Of these, only the fields that PresentMon asks for have Windows' names.
    (DXGK, (501,), 0): "hwnd:ptr",
    (DXGK, (266,), 0): "hContext:ptr SubmitSequence:u32 source:u32 target:ptr FlipInterval:u32",
    (DXGK, (422, 424), 0): "hContext:ptr queue:ptr ParentDxgHwQueue:ptr",
    (DXGK, (250,), 0): "pDxgAdapter:ptr NodeOrdinal:u32 EngineType:u32",
    (DXGK, (386,), 8): """VidPnSourceId:u32 PlaneCount:u32 PresentId:u64[PlaneCount]
        LayerIndex:u32[PlaneCount] FlipSubmitSequence:u32""",
    (WIN32K, (73,), 0): "DeviceType:u32",
    (WIN32K, (63,), 0): "flags:u8 hwnd:ptr",
    (DWM, (69, 70, 101), 0): "ulFlipChain:u64 hwnd:u64 ulSerialNumber:u64",
}


def event_info(provider, id, version, layout):
    """A record that holds the event's TRACE_EVENT_INFO."""
    fields = [word.split(":") for word in layout.split()]
    top = len(fields)
    if "luid" in layout:
        fields += [["lowpart", "u32"], ["highpart", "u32"]]
    properties = names = b""
    for name, kind in fields:
        kind, _, extent = kind.rstrip("]").partition("[")
        flags, count = 0, 1
        if extent.isdigit():
            flags, count = HAS_FIXED_COUNT, int(extent)
        elif extent:
            flags, count = COUNT_IS_A_FIELD, [field[0] for field in fields].index(extent)
        if kind == "luid":
            flags, types, size = flags | IS_STRUCT, (top, 2), 0
        else:
            types, size = (TYPES[kind][0], 0), TYPES[kind][1]
        name_offset = 112 + 24 * len(fields) + len(names)
        properties += struct.pack("<IIHHIHHI", flags, name_offset, *types, 0, count, size, 0)
        names += etl.wide(name)
    descriptor = struct.pack("<HBBBBHQ", id, version, 0, 4, 0, 0, 0)
    head = etl.guid(provider) + bytes(16) + descriptor + bytes(52)
    head += struct.pack("<III", len(fields), top, 0)
    return etl.classic(1, EVENT_METADATA, 32, head + properties + names)


def descriptions(change=lambda layout: layout):
    return [
        event_info(provider, id, version, change(layout))
        for (provider, ids, version), layout in LAYOUTS.items()
        for id in ids
    ]

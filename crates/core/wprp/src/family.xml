<EventCollector Id="C"><BufferSize Value="64"/><Buffers Value="10"/></EventCollector>
<SystemCollector Id="S"><Buffers Value="1.5" PercentageOfTotalMemory="true" MaximumBufferSpace="20"/>
  <MaximumFileSize Value="3" FileMode="Circular"/></SystemCollector>
<SystemProvider Id="K"><Keywords><Keyword Value="cswitch"/><Keyword Value="Loader"/></Keywords></SystemProvider>
<SystemProvider Id="K2" Base="K"><Keywords Operation="Remove"><Keyword Value="Loader"/></Keywords>
  <Keywords Operation="Add"><CustomKeyword Value="0x20"/></Keywords></SystemProvider>
<EventProvider Id="A" Name="*MySource" Level="4"><Keywords><Keyword Value="0x3"/><Keyword Value="4"/></Keywords></EventProvider>
<EventProvider Id="B" Base="A" Stack="true"><Keywords Operation="Remove"><Keyword Value="1"/></Keywords></EventProvider>
<Profile Id="P" Name="P"><Collectors>
  <SystemCollectorId Value="S"><SystemProviderId Value="K"/></SystemCollectorId>
  <EventCollectorId Value="C"><EventProviders><EventProviderId Value="A"/></EventProviders></EventCollectorId>
</Collectors></Profile>
<Profile Id="Q" Base="P" LoggingMode="memory"><Collectors Operation="Add">
  <SystemCollectorId Value="S"><SystemProviderId Value="K2"/></SystemCollectorId>
  <EventCollectorId Value="C"><Buffers Operation="Add" Value="6"/>
    <EventProviders Operation="Add"><EventProviderId Value="B"/></EventProviders></EventCollectorId>
</Collectors></Profile>
<Profile Id="R" Base="Q"><Collectors Operation="Remove"><SystemCollectorId Value="S"/></Collectors></Profile>

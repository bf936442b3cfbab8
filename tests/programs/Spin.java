public class Spin {
    static long inner(long value) {
        for (int step = 0; step < 200_000; step++) value = value * 6364136223846793005L + (value >>> 7);
        return value;
    }

    public static void main(String[] arguments) {
        var clock = java.lang.management.ManagementFactory.getThreadMXBean();
        long end = clock.getCurrentThreadCpuTime() + 500_000_000L, value = 1;
        while (clock.getCurrentThreadCpuTime() < end) value = inner(value);
        System.out.println(ProcessHandle.current().pid() + " " + value);
    }
}

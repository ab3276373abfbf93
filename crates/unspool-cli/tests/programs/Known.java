import java.io.InputStream;
import java.lang.management.ManagementFactory;
import java.util.Arrays;

/**
 * Each method's name begins with its caller's, so a frame that is missing or too many shows. It
 * runs for so many milliseconds. With "replace", it keeps loading a class under a new name and
 * unloading it, and its thread has the name of the class that it runs.
 */
public class Known {
  interface Shape {
    int m_virtual_call(int value);
  }

  static volatile Object kept;
  static final Object[] old = new Object[1 << 14];
  static final Shape[] shapes = {new One(), new Two(), new Three()};
  static final RuntimeException failure = new RuntimeException();

  static class One implements Shape {
    public int m_virtual_call(int value) { return value + 1; }
  }

  static class Two implements Shape {
    public int m_virtual_call(int value) { return value * 3; }
  }

  static class Three implements Shape {
    public int m_virtual_call(int value) { return value ^ 5; }
  }

  static int m_virtual(int value) {
    for (int i = 0; i < 60; i++) value = shapes[i % 3].m_virtual_call(value);
    return value;
  }

  static int m_tiny_a_b(int value) { return value + 1; }

  static int m_tiny_a(int value) { return m_tiny_a_b(value) + m_tiny_a_b(value >> 1); }

  static int m_tiny(int value) {
    for (int i = 0; i < 30; i++) value = m_tiny_a(value);
    return value;
  }

  static void m_store(int value) {
    for (int i = 0; i < 4; i++) old[(value + i * 997) & (old.length - 1)] = new int[8];
  }

  static int m_stubs(int value) {
    kept = Arrays.copyOf(old, 200);
    return (int) (Math.sin(value) * System.nanoTime()) + new Object().hashCode();
  }

  static void m_catch_throw(int value) {
    if (value % 16 == 0) throw failure;
  }

  static int m_catch(int value) {
    try {
      m_catch_throw(value);
      return 0;
    } catch (RuntimeException e) {
      return 1;
    }
  }

  static int m(int value) {
    m_store(value);
    return m_virtual(value) + m_tiny(value) + m_stubs(value) + m_catch(value);
  }

  static final long START = System.currentTimeMillis();

  static void nap() {
    try {
      Thread.sleep(1000000);
    } catch (InterruptedException e) {
      return;
    }
  }

  public static class Copy0000 implements Runnable {
    static long sum;

    static long spin(long value) {
      for (int i = 0; i < 100; i++) value = value * 31 + i;
      return value;
    }

    public void run() {
      for (int i = 0; i < 20000; i++) sum = spin(sum);
    }
  }

  static class Loader extends ClassLoader {
    Runnable define(String template, String name) throws Exception {
      byte[] bytes = template.replace("Copy0000", name).getBytes("ISO-8859-1");
      return (Runnable) defineClass(null, bytes, 0, bytes.length).getConstructor().newInstance();
    }
  }

  // Whether this thread has run for so many milliseconds. A busy machine must not leave the tests with few samples.
  static boolean hasRun(long time) {
    return System.currentTimeMillis() - START >= time
        && ManagementFactory.getThreadMXBean().getCurrentThreadCpuTime() / 1000000 >= time;
  }

  static void replace(long time) throws Exception {
    StringBuilder template = new StringBuilder();
    try (InputStream in = Known.class.getResourceAsStream("Known$Copy0000.class")) {
      for (int next; (next = in.read()) >= 0; ) template.append((char) next);
    }
    for (int i = 1; !hasRun(time); i++) {
      String name = "Copy" + (1000 + i % 9000);
      Thread.currentThread().setName(name);
      new Loader().define(template.toString(), name).run();
      if (i % 8 == 0) System.gc();
    }
  }

  public static void main(String[] arguments) throws Exception {
    long time = Long.parseLong(arguments[0]);
    Thread sleeper = new Thread(Known::nap, "sleeper");
    sleeper.setDaemon(true);
    sleeper.start();
    System.out.println("ready");
    if (arguments.length > 1) replace(time);
    for (int i = 0; i % 256 != 0 || !hasRun(time); i++) m(i);
  }
}
